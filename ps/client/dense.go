package client

import (
	"context"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A Dense is a dense table, over all servers. Slices cover the whole table.
type Dense struct {
	client *Client
	name   string
	config ps.DenseConfig
}

// Dense returns the dense table that the servers know by name.
func (c *Client) Dense(name string) (*Dense, error) {
	config, ok := c.job.Dense[name]
	if !ok {
		return nil, refusef("there is no dense table %q", name)
	}
	return &Dense{c, name, config}, nil
}

// Config returns the table's configuration.
func (d *Dense) Config() ps.DenseConfig { return d.config }

// Pull reads the weights.
func (d *Dense) Pull(ctx context.Context, weights []float32) error {
	if err := d.checkLength(weights); err != nil {
		return err
	}
	return d.client.runUnordered(ctx, d.pullCall(weights))
}

// PullAsync starts a Pull. Leave weights alone until it has ended.
func (d *Dense) PullAsync(ctx context.Context, weights []float32) (*Pending, error) {
	if err := d.checkLength(weights); err != nil {
		return nil, err
	}
	return d.client.startCall(ctx, callOptions{async: true}, d.pullCall(weights))
}

func (d *Dense) pullCall(weights []float32) func(context.Context, *session) error {
	return d.client.unmixed(func(ctx context.Context, s *session) error {
		return s.eachServer(ctx, func(ctx context.Context, server int) error {
			return s.pull(ctx, server, wire.Tables_PullDense_FullMethodName, d.name, nil, d.share(weights, server))
		})
	})
}

// Push sends a gradient. A sync table holds it until the next barrier.
func (d *Dense) Push(ctx context.Context, gradient []float32) error {
	if err := d.checkPush(gradient); err != nil {
		return err
	}
	return d.client.runChange(ctx, d.sendCall(wire.Tables_PushDense_FullMethodName, gradient))
}

// PushAsync starts a Push of a copy of gradient. Cancelling ctx cancels the push.
func (d *Dense) PushAsync(ctx context.Context, gradient []float32) (*Pending, error) {
	if err := d.checkPush(gradient); err != nil {
		return nil, err
	}
	return d.client.startChange(ctx, true, d.sendCall(wire.Tables_PushDense_FullMethodName, slices.Clone(gradient)))
}

// Set overwrites the weights.
func (d *Dense) Set(ctx context.Context, weights []float32) error {
	if err := d.checkValues(weights); err != nil {
		return err
	}
	return d.client.runChange(ctx, d.sendCall(wire.Tables_SetDense_FullMethodName, weights))
}

// SetRateScale sets the multiplier of the learning rate.
func (d *Dense) SetRateScale(ctx context.Context, scale float32) error {
	req := &wire.TableRequest{Table: d.name, Values: mem.Bytes([]float32{scale})}
	_, err := d.client.broadcast(ctx, wire.Tables_SetRateScale_FullMethodName, req)
	return err
}

// Clear returns the table to its initial values.
func (d *Dense) Clear(ctx context.Context) error {
	_, err := d.client.broadcast(ctx, wire.Tables_Clear_FullMethodName, &wire.TableRequest{Table: d.name})
	return err
}

func (d *Dense) sendCall(method string, values []float32) func(context.Context, *change) error {
	return func(ctx context.Context, ch *change) error {
		return ch.eachServer(ctx, func(ctx context.Context, server int) error {
			_, err := ch.sendTable(ctx, server, method, &wire.TableRequest{Table: d.name, Values: mem.Bytes(d.share(values, server))})
			return err
		})
	}
}

func (d *Dense) share(values []float32, server int) []float32 {
	start, end := ps.DenseRange(d.config.Size, ps.Place{Server: server, Servers: d.client.job.Servers})
	return values[start:end]
}

// checkValues finds what any one server would refuse, before the others accept their shares.
func (d *Dense) checkValues(values []float32) error {
	if err := d.checkLength(values); err != nil {
		return err
	}
	return checkFinite(d.name, values)
}

func (d *Dense) checkPush(gradient []float32) error {
	if err := d.checkValues(gradient); err != nil {
		return err
	}
	if err := d.config.CheckPush(gradient); err != nil {
		return refusef("table %q: %w", d.name, err)
	}
	return nil
}

func (d *Dense) checkLength(values []float32) error {
	if len(values) != d.config.Size {
		return refusef("table %q: %d values for %d weights", d.name, len(values), d.config.Size)
	}
	return nil
}

func checkFinite(table string, values []float32) error {
	if i := rowrule.FirstNonFinite(values); i >= 0 {
		return refusef("table %q: value %d is %v", table, i, values[i])
	}
	return nil
}

package client

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/calendar"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

const (
	// chunkBytes is the most that one message of a large batch carries.
	chunkBytes = 4 << 20
	maxKeys    = 1 << 30
	// A large pull goes to a server in several parts at once, so that looking up one
	// overlaps with sending another.
	parallelPulls = 4
	minPullKeys   = 4096
)

// A Sparse is a sparse table, over all servers. Each key has one row of floats, as
// wide as [ps.Layout] says. Batches of any size are split to fit the message limit.
type Sparse struct {
	client *Client
	name   string
	config ps.SparseConfig
	layout ps.Layout
}

// Sparse returns the sparse table that the servers know by name.
func (c *Client) Sparse(name string) (*Sparse, error) {
	config, ok := c.job.Sparse[name]
	if !ok {
		return nil, refusef("there is no sparse table %q", name)
	}
	return &Sparse{c, name, config.WithDefaults(), config.Layout()}, nil
}

// Config returns the table's configuration, with defaults filled in.
func (t *Sparse) Config() ps.SparseConfig { return t.config }

// Pull reads PullWidth values for each key. An unknown key gives zeros.
func (t *Sparse) Pull(ctx context.Context, keys []uint64, values []float32) error {
	if err := t.checkLength(keys, values, t.layout.PullWidth); err != nil {
		return err
	}
	return t.client.runUnordered(ctx, t.pullCall(wire.Tables_PullSparse_FullMethodName, keys, values, t.layout.PullWidth))
}

// PullAsync starts a Pull. Leave keys and values alone until it has ended.
func (t *Sparse) PullAsync(ctx context.Context, keys []uint64, values []float32) (*Pending, error) {
	if err := t.checkLength(keys, values, t.layout.PullWidth); err != nil {
		return nil, err
	}
	return t.client.startCall(ctx, callOptions{async: true}, t.pullCall(wire.Tables_PullSparse_FullMethodName, keys, values, t.layout.PullWidth))
}

// Fetch reads whole rows of RowWidth floats, creating those that are missing.
func (t *Sparse) Fetch(ctx context.Context, keys []uint64, rows []float32) error {
	if err := t.checkLength(keys, rows, t.layout.RowWidth); err != nil {
		return err
	}
	t.client.trains.Store(true)
	return t.client.runUnordered(ctx, t.pullCall(wire.Tables_Fetch_FullMethodName, keys, rows, t.layout.RowWidth))
}

// Peek is Fetch that creates nothing. The row of an unknown key starts with NaN.
func (t *Sparse) Peek(ctx context.Context, keys []uint64, rows []float32) error {
	if err := t.checkLength(keys, rows, t.layout.RowWidth); err != nil {
		return err
	}
	return t.client.runUnordered(ctx, t.pullCall(wire.Tables_Peek_FullMethodName, keys, rows, t.layout.RowWidth))
}

// Prefetch has servers with a disk bring the keys' rows into memory, as for the next pass.
func (t *Sparse) Prefetch(ctx context.Context, keys []uint64) error {
	if err := t.checkLength(keys, nil, 0); err != nil {
		return err
	}
	return t.client.runUnordered(ctx, t.pullCall(wire.Tables_Prefetch_FullMethodName, keys, nil, 0))
}

func (t *Sparse) pullCall(method string, keys []uint64, values []float32, width int) func(context.Context, *session) error {
	return t.client.unmixed(func(ctx context.Context, s *session) error {
		r := route(keys, len(s.conns))
		defer r.release()
		// Sending a few keys twice costs less than moving every row afterwards.
		if len(s.conns) == 1 && len(keys)-len(r.keys) <= len(keys)/16 {
			err := t.pullFrom(ctx, s, 0, method, keys, values, width)
			r.copyToRepeats(values, width)
			return err
		}
		r.rows = resize(r.rows, len(r.keys)*width)
		err := s.eachServer(ctx, func(ctx context.Context, server int) error {
			from, to := r.starts[server], r.starts[server+1]
			return t.pullFrom(ctx, s, server, method, r.keys[from:to], r.rows[from*width:to*width], width)
		})
		if err == nil {
			r.scatter(values, r.rows, width)
		}
		return err
	})
}

func (t *Sparse) pullFrom(ctx context.Context, s *session, server int, method string, keys []uint64, values []float32, width int) error {
	limit := min(t.keysPerMessage(width), max(minPullKeys, (len(keys)+parallelPulls-1)/parallelPulls))
	if len(keys) > 0 && len(keys) <= limit {
		return s.pull(ctx, server, method, t.name, keys, values)
	}
	parts, ctx := errgroup.WithContext(ctx)
	parts.SetLimit(parallelPulls)
	for from, to := range chunks(0, len(keys), limit) {
		parts.Go(func() error { return s.pull(ctx, server, method, t.name, keys[from:to], values[from*width:to*width]) })
	}
	return parts.Wait()
}

// Push sends PushWidth values for each key. The rows of a repeated key are summed
// in order, and keep the first one's slot. A sync table holds them until the next barrier.
func (t *Sparse) Push(ctx context.Context, keys []uint64, gradients []float32) error {
	send, err := t.preparePush(keys, gradients)
	if err != nil {
		return err
	}
	return t.client.runChange(ctx, send)
}

// PushAsync starts a Push of a copy of its arguments. Cancelling ctx cancels the push.
func (t *Sparse) PushAsync(ctx context.Context, keys []uint64, gradients []float32) (*Pending, error) {
	send, err := t.preparePush(keys, gradients)
	if err != nil {
		return nil, err
	}
	return t.client.startChange(ctx, true, send)
}

func (t *Sparse) preparePush(keys []uint64, gradients []float32) (func(context.Context, *change) error, error) {
	if err := t.checkValues(keys, gradients, t.layout.PushWidth); err != nil {
		return nil, err
	}
	summedFrom := ps.PushShow
	if t.config.Mode == ps.Geo {
		summedFrom = 0
	}
	r := route(keys, len(t.client.conns))
	merged := r.gather(gradients, t.layout.PushWidth, func(into, row []float32) {
		for i := summedFrom; i < len(row); i++ {
			into[i] += row[i]
		}
	})
	// Checking here keeps one server from refusing what the others have applied.
	if err := t.config.RowFormat().CheckPush(r.keys, merged); err != nil {
		return nil, wire.Refuse(fmt.Errorf("table %q: %w", t.name, err))
	}
	return t.sendCall(wire.Tables_PushSparse_FullMethodName, r, t.layout.PushWidth, merged, nil), nil
}

// Set overwrites PullWidth values for each key. The last row of a repeated key wins.
func (t *Sparse) Set(ctx context.Context, keys []uint64, values []float32) error {
	width := t.layout.PullWidth
	if err := t.checkValues(keys, values, width); err != nil {
		return err
	}
	r := route(keys, len(t.client.conns))
	latest := r.gather(values, width, func(into, row []float32) { copy(into, row) })
	return t.client.runChange(ctx, t.sendCall(wire.Tables_SetSparse_FullMethodName, r, width, latest, nil))
}

// WriteBack returns rows that were fetched and then trained elsewhere. See
// [ps.SparseTable.WriteBack]. The keys must be distinct.
func (t *Sparse) WriteBack(ctx context.Context, keys []uint64, fetched, trained []float32) error {
	width := t.layout.RowWidth
	if err := cmp.Or(t.checkValues(keys, fetched, width), t.checkValues(keys, trained, width)); err != nil {
		return err
	}
	r := route(keys, len(t.client.conns))
	if len(r.keys) != len(keys) {
		return refusef("table %q: a write-back repeats a key", t.name)
	}
	if !r.isIdentity() {
		fetched, trained = r.gather(fetched, width, nil), r.gather(trained, width, nil)
	}
	return t.client.runChange(ctx, t.sendCall(wire.Tables_WriteBack_FullMethodName, r, width, trained, fetched))
}

// sendCall takes over r. values and fetched are in its order, and fetched may be nil.
func (t *Sparse) sendCall(method string, r *routing, width int, values, fetched []float32) func(context.Context, *change) error {
	limit := t.keysPerMessage(width)
	if fetched != nil {
		limit = t.keysPerMessage(2 * width)
	}
	return func(ctx context.Context, ch *change) error {
		defer r.release()
		return ch.eachServer(ctx, func(ctx context.Context, server int) error {
			for from, to := range chunks(r.starts[server], r.starts[server+1], limit) {
				req := &wire.TableRequest{Table: t.name, Keys: mem.Bytes(r.keys[from:to]), Values: mem.Bytes(values[from*width : to*width])}
				if fetched != nil {
					req.Fetched = mem.Bytes(fetched[from*width : to*width])
				}
				if _, err := ch.sendTable(ctx, server, method, req); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

func (t *Sparse) keysPerMessage(width int) int {
	return max(min(chunkBytes, t.client.job.MaxMessageBytes-wire.Envelope)/(8+4*width), 1)
}

// PullGeo returns the rows of a geo table that have changed since this trainer last asked.
func (t *Sparse) PullGeo(ctx context.Context) (keys []uint64, values []float32, err error) {
	results, err := t.client.broadcast(ctx, wire.Tables_PullGeo_FullMethodName, &wire.TableRequest{Table: t.name})
	if err != nil {
		return nil, nil, err
	}
	for _, result := range results {
		moreKeys, keysErr := wire.Words[uint64](result.Keys)
		moreValues, valuesErr := wire.Words[float32](result.Values)
		if err := cmp.Or(keysErr, valuesErr); err != nil {
			return nil, nil, err
		}
		keys, values = append(keys, moreKeys...), append(values, moreValues...)
	}
	return keys, values, nil
}

// SetDay ages the rows up to a day, counted from 1970 or written as YYYYMMDD.
// Every trainer may call it.
func (t *Sparse) SetDay(ctx context.Context, day int) error {
	_, err := t.client.broadcast(ctx, wire.Tables_SetDay_FullMethodName, &wire.TableRequest{Table: t.name, Days: int64(day)})
	return err
}

// Age adds to the days that each row has gone unseen.
func (t *Sparse) Age(ctx context.Context, days int) error {
	_, err := t.client.broadcast(ctx, wire.Tables_Age_FullMethodName, &wire.TableRequest{Table: t.name, Days: int64(days)})
	return err
}

// Shrink decays every row's counts, and deletes the rows that score too low or are too old.
// Every call decays again, also one that is replayed after a restart; see [Sparse.EndDay].
func (t *Sparse) Shrink(ctx context.Context) (deleted int64, err error) {
	results, err := t.client.broadcast(ctx, wire.Tables_Shrink_FullMethodName, &wire.TableRequest{Table: t.name})
	for _, result := range results {
		deleted += result.GetNumber()
	}
	return deleted, err
}

// EndDay shrinks and ages the table once for a date, however many trainers call it and
// however often; see [ps.SparseTable.EndDay]. It returns when that is done on all servers,
// and no checkpoint holds it on only some. Only the call that did it gets ended and a count.
//
// Servers refuse a date over a year ahead, since a mistyped one would delete every row.
func (t *Sparse) EndDay(ctx context.Context, date time.Time) (deleted int64, ended bool, err error) {
	day, err := calendar.DayOf(date)
	if err != nil {
		return 0, false, wire.Refuse(err)
	}
	result, err := t.client.askLeader(ctx, wire.Leader_EndDay_FullMethodName, func(call *wire.Call) any {
		return &wire.TableRequest{Call: call, Table: t.name, Days: int64(day)}
	})
	return result.GetNumber(), result.GetEnded(), err
}

// Clear deletes every row.
func (t *Sparse) Clear(ctx context.Context) error {
	_, err := t.client.broadcast(ctx, wire.Tables_Clear_FullMethodName, &wire.TableRequest{Table: t.name})
	return err
}

// Export is [Client.Export] for this table.
func (t *Sparse) Export(ctx context.Context, kind ps.ExportKind) (number int64, err error) {
	return t.client.Export(ctx, kind, t.name)
}

func (t *Sparse) checkValues(keys []uint64, values []float32, width int) error {
	if err := t.checkLength(keys, values, width); err != nil {
		return err
	}
	return checkFinite(t.name, values)
}

func (t *Sparse) checkLength(keys []uint64, values []float32, width int) error {
	if len(keys) > maxKeys {
		return refusef("table %q: %d keys in one call, over the limit of %d", t.name, len(keys), maxKeys)
	}
	if len(values) != len(keys)*width {
		return refusef("table %q: %d values for %d keys, want %d for each", t.name, len(values), len(keys), width)
	}
	return nil
}

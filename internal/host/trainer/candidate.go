package trainer

import (
	"context"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/tensor"
)

// A candidate is a checkpoint that a load is trying.
type candidate struct {
	values, tensors *checkpoint.Source

	// catalog is read while the trainer makes its plan. These are set once listed is closed.
	listed     chan struct{}
	catalog    []*tensor.Stored
	byName     map[string]*tensor.Stored
	catalogErr error
}

func (c *candidate) readValues(ctx context.Context, rank int) (wire.Body, error) {
	if rank < 0 || rank >= len(c.values.Shares) {
		return nil, wire.Usagef("the checkpoint has no rank %d", rank)
	}
	share := c.values.Shares[rank]
	if share.Kind != valuesKind || len(share.Files) != 1 || share.Files[0].Size() > wire.MaxBodySize {
		return nil, incompatible.Errorf("part %q does not hold the values of a Python state", valuesPart)
	}
	body := make([]byte, share.Files[0].Size())
	if err := share.Files[0].Read(ctx, checkpoint.Range{Data: body}); err != nil {
		return nil, err
	}
	return body, nil
}

func (c *candidate) startCatalog(ctx context.Context) {
	c.listed = make(chan struct{})
	go func() {
		defer close(c.listed)
		c.catalog, c.catalogErr = tensor.Catalog(ctx, c.tensors)
		c.byName = make(map[string]*tensor.Stored, len(c.catalog))
		for _, t := range c.catalog {
			c.byName[t.Name] = t
		}
	}()
}

func (c *candidate) waitForCatalog() error {
	<-c.listed
	return c.catalogErr
}

func (c *candidate) listTensors() (wire.Catalog, error) {
	if err := c.waitForCatalog(); err != nil {
		return nil, err
	}
	result := make(wire.Catalog, 0, len(c.catalog))
	for _, t := range c.catalog {
		result = append(result, wire.StoredTensor{Name: t.Name, DType: t.DType, Shape: append([]int64{}, t.Shape...)})
	}
	return result, nil
}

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
	// A Python state has values and tensors. Any other checkpoint has stored.
	values, tensors *checkpoint.Source
	stored          *checkpoint.Checkpoint

	// catalog is read while the trainer makes its plan. These are set once listed is closed.
	listed     chan struct{}
	catalog    wire.Catalog
	byName     map[string]*tensor.Stored
	catalogErr error
	// These are only for what is no Python state.
	contents []wire.StoredPart
	files    []*checkpoint.StoredFile

	// reads are the results of those under way, oldest first.
	reads []<-chan error
}

func newCandidate(stored *checkpoint.Checkpoint) *candidate {
	values, tensors := stored.Source(valuesPart), stored.Source(tensorsPart)
	if values == nil || tensors == nil || values.Shares[0].Kind != valuesKind {
		return &candidate{stored: stored}
	}
	return &candidate{values: values, tensors: tensors}
}

func (c *candidate) phase(name string) wire.Phase {
	if c.values == nil {
		return wire.Phase{Name: name, WorldSize: c.stored.Info.WorldSize, InParts: true}
	}
	return wire.Phase{Name: name, WorldSize: len(c.values.Shares)}
}

func (c *candidate) readValues(ctx context.Context, rank int) (wire.Body, error) {
	if c.values == nil {
		return nil, incompatible.Errorf("it holds no Python state, only the parts %q", c.stored.Parts())
	}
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
	c.listed, c.catalog, c.byName = make(chan struct{}), wire.Catalog{}, map[string]*tensor.Stored{}
	go func() {
		defer close(c.listed)
		if c.values == nil {
			c.catalogErr = c.listContents(ctx)
			return
		}
		found, err := tensor.Catalog(ctx, c.tensors)
		c.addToCatalog("", found)
		c.catalogErr = err
	}()
}

func (c *candidate) addToCatalog(prefix string, tensors []*tensor.Stored) {
	for _, t := range tensors {
		c.byName[prefix+t.Name] = t
		c.catalog = append(c.catalog, wire.StoredTensor{Name: prefix + t.Name, DType: t.DType, Shape: append([]int64{}, t.Shape...)})
	}
}

func (c *candidate) waitForCatalog() error {
	<-c.listed
	return c.catalogErr
}

package agent

import (
	"context"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/tensor"
)

// Allocating new memory takes about as long as reading into it, so a read goes in
// batches: some allocate while others wait for the store.
const (
	minBatchSize    = 64 << 20
	maxBatches      = 16
	parallelBatches = 3
)

// readBlocks grows the memory to size and fills it. It is the trainer's staging copy.
func (c *candidate) readBlocks(ctx context.Context, b blocks, m *memory, size int64) error {
	if err := c.waitForCatalog(); err != nil {
		return err
	}
	fresh, err := m.grow(size)
	if err != nil {
		return err
	}
	defer fresh.allocateAll()
	wanted, err := c.match(b, m.data)
	if err != nil {
		return err
	}

	readers, ctx := errgroup.WithContext(ctx)
	readers.SetLimit(parallelBatches)
	for _, batch := range splitIntoBatches(wanted, max(minBatchSize, len(m.data)/maxBatches)) {
		readers.Go(func() error {
			for _, block := range batch {
				fresh.allocate(block.Data)
			}
			return tensor.Read(ctx, batch...)
		})
	}
	return readers.Wait()
}

func (c *candidate) match(b blocks, memory []byte) ([]tensor.Block, error) {
	wanted := make([]tensor.Block, 0, len(b.Names))
	err := b.each(memory, func(name string, form *form, data []byte) error {
		block, whole := tensor.Block{From: c.byName[name], Shape: form.Shape, Data: data}, form.Shape
		if form.Shard != nil {
			block.Offset, whole = form.Shard.Offset, form.Shard.Whole
		}
		if block.From == nil || block.From.DType != form.DType || !slices.Equal(block.From.Shape, whole) {
			return incompatible.Errorf("it has no tensor %q of %s %v", name, form.DType, whole)
		}
		wanted = append(wanted, block)
		return nil
	})
	return wanted, err
}

// splitIntoBatches goes by name, as files do, so that few chunks are read twice.
func splitIntoBatches(blocks []tensor.Block, batchSize int) (batches [][]tensor.Block) {
	total := 0
	for _, block := range blocks {
		total += len(block.Data)
	}
	if total > batchSize {
		slices.SortStableFunc(blocks, func(a, b tensor.Block) int { return strings.Compare(a.From.Name, b.From.Name) })
	}
	start, size := 0, 0
	for i, block := range blocks {
		size += len(block.Data)
		if size >= batchSize || i == len(blocks)-1 {
			batches = append(batches, blocks[start:i+1])
			start, size = i+1, 0
		}
	}
	return batches
}

package trainer

import (
	"context"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/host/buffers"
	"github.com/ckpt/ckpt/internal/host/wire"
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

// readBlocks grows the buffer and fills it. It is the trainer's staging copy.
func (c *candidate) readBlocks(ctx context.Context, args *wire.ReadBlocks, buffer *buffers.Buffer) error {
	if err := c.waitForCatalog(); err != nil {
		return err
	}
	fresh, err := buffer.Grow(args.Size)
	if err != nil {
		return err
	}
	defer fresh.AllocateAll()
	wanted, err := c.match(args.Blocks, buffer)
	if err != nil {
		return err
	}

	readers, ctx := errgroup.WithContext(ctx)
	readers.SetLimit(parallelBatches)
	for _, batch := range splitIntoBatches(wanted, max(minBatchSize, int(buffer.Size())/maxBatches)) {
		readers.Go(func() error {
			for _, block := range batch {
				fresh.Allocate(block.Data)
			}
			return tensor.Read(ctx, batch...)
		})
	}
	return readers.Wait()
}

func (c *candidate) match(blocks wire.Blocks, buffer *buffers.Buffer) ([]tensor.Block, error) {
	wanted := make([]tensor.Block, 0, len(blocks.Names))
	err := buffer.Each(blocks, func(name string, form *wire.Form, data []byte) error {
		block, whole := tensor.Block{From: c.byName[name], Shape: form.Shape, Data: data}, form.Shape
		if form.Shard != nil {
			block.Offset, whole = form.Shard.Offset, form.Shard.Whole
		}
		if block.From == nil && slices.Contains(whole, 0) {
			return nil // DCP stores nothing for an empty tensor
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

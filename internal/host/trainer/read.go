package trainer

import (
	"cmp"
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

// readBlocks grows the buffer, which is the trainer's staging copy or its window, and starts to fill it.
func (c *candidate) readBlocks(ctx context.Context, args *wire.ReadBlocks, buffer *buffers.Buffer) error {
	if err := c.waitForCatalog(); err != nil {
		return err
	}
	if len(c.reads) > 0 && args.Size > buffer.Size() {
		return wire.Usagef("the memory cannot grow while it is being read into")
	}
	fresh, err := buffer.Grow(args.Size)
	if err != nil {
		return err
	}
	defer fresh.AllocateAll()
	var wanted []tensor.Block
	err = buffer.Each(args.Blocks, func(name string, form *wire.Form, data []byte) error {
		block, err := c.match(name, form)
		if block.From != nil {
			block.Data = data
			wanted = append(wanted, block)
		}
		return err
	})
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	c.reads = append(c.reads, done)
	go func() { done <- readInBatches(ctx, wanted, fresh, max(minBatchSize, int(args.Size)/maxBatches)) }()
	return c.waitForReads(max(args.Ahead, 0))
}

// waitForReads leaves only so many of the latest reads under way.
func (c *candidate) waitForReads(ahead int) (err error) {
	for len(c.reads) > ahead {
		err = cmp.Or(err, <-c.reads[0])
		c.reads = c.reads[1:]
	}
	return err
}

func readInBatches(ctx context.Context, wanted []tensor.Block, fresh buffers.FreshPages, batchSize int) error {
	readers, ctx := errgroup.WithContext(ctx)
	readers.SetLimit(parallelBatches)
	for _, batch := range splitIntoBatches(wanted, batchSize) {
		readers.Go(func() error {
			for _, block := range batch {
				fresh.Allocate(block.Data)
			}
			return tensor.Read(ctx, batch...)
		})
	}
	return readers.Wait()
}

func (c *candidate) checkBlocks(blocks wire.Blocks) error {
	if err := c.waitForCatalog(); err != nil {
		return err
	}
	return blocks.Each(func(name string, form *wire.Form, _ int64) error {
		_, err := c.match(name, form)
		return err
	})
}

// match returns a block without memory, which is empty if there is nothing to read.
func (c *candidate) match(name string, form *wire.Form) (tensor.Block, error) {
	block, whole := tensor.Block{From: c.byName[name], Shape: form.Shape}, form.Shape
	if form.Shard != nil {
		block.Offset, whole = form.Shard.Offset, form.Shard.Whole
	}
	if block.From == nil && slices.Contains(whole, 0) {
		return tensor.Block{}, nil // DCP stores nothing for an empty tensor
	}
	if block.From == nil || block.From.DType != form.DType || !slices.Equal(block.From.Shape, whole) {
		return tensor.Block{}, incompatible.Errorf("it has no tensor %q of %s %v", name, form.DType, whole)
	}
	return block, nil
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

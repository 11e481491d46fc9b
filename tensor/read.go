package tensor

import (
	"context"
	"fmt"
)

// A Block is a box of a stored tensor, and the memory to read it into.
type Block struct {
	From *Stored
	// Offset is where the box starts. If it is nil, the block is the whole tensor.
	Offset, Shape []int64
	Data          []byte
}

// Read fills the blocks in parallel, fetching only the chunks that they touch, each
// once. After an error their contents are unspecified.
func Read(ctx context.Context, blocks ...Block) error {
	plan := newPlan()
	for _, b := range blocks {
		if err := b.check(); err != nil {
			return fmt.Errorf("block of tensor %q: %w", b.From.Name, err)
		}
		if err := plan.addBlock(b); err != nil {
			return err
		}
	}
	return plan.run(ctx)
}

func (b Block) check() error {
	shape := b.From.Shape
	if b.Offset != nil {
		shape = b.Shape
		if err := (Shard{b.From.Shape, b.Offset}).check(b.From.DType, b.Shape); err != nil {
			return err
		}
	}
	if size := mustSize(b.From.DType, shape); size != int64(len(b.Data)) {
		return fmt.Errorf("it takes %d bytes, not %d", size, len(b.Data))
	}
	return nil
}

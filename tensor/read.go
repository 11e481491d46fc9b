package tensor

import (
	"context"
	"fmt"

	"github.com/ckpt/ckpt/internal/safetensors"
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
	plan := reads{}
	for _, b := range blocks {
		want, err := b.box()
		if err != nil {
			return fmt.Errorf("block of tensor %q: %w", b.From.Name, err)
		}
		if err := plan.add(b.From, want, b.Data); err != nil {
			return err
		}
	}
	return plan.run(ctx)
}

func (b Block) box() (box, error) {
	want := box{shape: b.From.Shape}
	if b.Offset != nil {
		want = box{b.Offset, b.Shape}
		if err := (Shard{b.From.Shape, b.Offset}).check(b.From.DType, b.Shape); err != nil {
			return want, err
		}
	}
	size := want.volume() * safetensors.Bits(string(b.From.DType)) / 8
	if size != int64(len(b.Data)) {
		return want, fmt.Errorf("it takes %d bytes, not %d", size, len(b.Data))
	}
	return want, nil
}

package weights

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/internal/safetensors"
)

// A Piece is a tensor as one file holds it.
type Piece struct {
	safetensors.Entry
	File *File
	// start is where a DCP slice lies in the whole. It is nil for a whole tensor.
	start []int64
}

// A Weight is a whole tensor. Its pieces fill it exactly.
type Weight struct {
	safetensors.Entry
	Pieces []Piece
}

// joinPieces makes one weight of the pieces of each name.
func joinPieces(pieces []Piece) ([]Weight, error) {
	var weights []Weight
	position := map[string]int{}
	for _, p := range pieces {
		i, isKnown := position[p.Name]
		if !isKnown {
			i, position[p.Name] = len(weights), len(weights)
			weights = append(weights, Weight{Entry: p.Entry})
		}
		weights[i].Pieces = append(weights[i].Pieces, p)
	}
	for i := range weights {
		if err := weights[i].measure(); err != nil {
			return nil, fmt.Errorf("%s: %w", weights[i].Pieces[0].File.Label, err)
		}
	}
	return weights, nil
}

// measure sets the shape to what the slices reach, since DCP does not record it.
func (w *Weight) measure() (err error) {
	if len(w.Pieces) == 1 && w.Pieces[0].start == nil {
		return nil
	}
	w.Shape = make([]int64, len(w.Shape))
	var filled int64
	for i, p := range w.Pieces {
		if p.start == nil {
			return fmt.Errorf("%w: the tensor %q is also in %s, and no index says which counts", safetensors.ErrFormat, w.Name, w.Pieces[max(i, 1)].File.Label)
		}
		if p.DType != w.DType || len(p.Shape) != len(w.Shape) || slices.ContainsFunc(w.Pieces[:i], p.overlaps) {
			return fmt.Errorf("%w: the slice of %q in %s overlaps or does not fit the others", safetensors.ErrFormat, w.Name, p.File.Label)
		}
		for dim := range w.Shape {
			w.Shape[dim] = max(w.Shape[dim], p.start[dim]+p.Shape[dim])
		}
		filled += p.Size
	}
	w.Size, err = safetensors.SizeOf(w.DType, w.Shape)
	if err != nil || filled != w.Size {
		return fmt.Errorf("%w: DCP's slices of %q leave a gap in %v, so a rank's file is missing", ErrIncomplete, w.Name, w.Shape)
	}
	if len(w.Pieces) > 1 && safetensors.Bits(w.DType)%8 != 0 {
		return fmt.Errorf("%w: the slices of %q cannot be joined, since %s is packed", safetensors.ErrFormat, w.Name, w.DType)
	}
	return nil
}

func (p Piece) overlaps(other Piece) bool {
	for dim := range p.Shape {
		if max(p.start[dim], other.start[dim]) >= min(p.start[dim]+p.Shape[dim], other.start[dim]+other.Shape[dim]) {
			return false
		}
	}
	return true
}

// Write streams the whole tensor. Row-major order visits each slice in the slice's own
// order, so each is read once from front to back.
func (w Weight) Write(ctx context.Context, out io.Writer) error {
	var readers []*pieceReader
	for _, p := range w.Pieces {
		if p.Size > 0 {
			readers = append(readers, &pieceReader{Piece: p, left: p.Size})
		}
	}
	var err error
	if len(readers) == 1 {
		err = readers[0].copy(ctx, out, w.Size)
	} else if len(readers) > 1 {
		buffered := bufio.NewWriterSize(out, 1<<20)
		err = errors.Join(w.interleave(ctx, buffered, readers, 0), buffered.Flush())
	}
	for _, r := range readers {
		err = errors.Join(err, r.close())
	}
	return err
}

// interleave writes one block of the dimensions from dim on, which the readers share.
func (w Weight) interleave(ctx context.Context, out io.Writer, readers []*pieceReader, dim int) error {
	for at := int64(0); at < w.Shape[dim]; {
		here := slices.DeleteFunc(slices.Clone(readers), func(r *pieceReader) bool { return at < r.start[dim] || at >= r.start[dim]+r.Shape[dim] })
		var err error
		if len(here) == 1 { // so it spans the later dimensions
			size, _ := safetensors.SizeOf(w.DType, here[0].Shape[dim:]) // part of a shape that was checked
			err, at = here[0].copy(ctx, out, size), at+here[0].Shape[dim]
		} else {
			err, at = w.interleave(ctx, out, here, dim+1), at+1
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// A pieceReader holds its file open only from its first byte to its last.
type pieceReader struct {
	Piece
	left   int64
	stream io.ReadCloser
}

func (r *pieceReader) copy(ctx context.Context, out io.Writer, size int64) (err error) {
	if r.stream == nil {
		r.stream, err = r.File.Open(ctx, r.Offset, r.Size)
		if err != nil {
			return err
		}
	}
	if _, err := io.CopyN(out, r.stream, size); err != nil {
		return fmt.Errorf("%s: %w", r.File.Label, err)
	}
	r.left -= size
	if r.left == 0 {
		return r.close()
	}
	return nil
}

func (r *pieceReader) close() error {
	stream := r.stream
	if stream == nil {
		return nil
	}
	r.stream = nil
	return stream.Close()
}

// Package blend streams the mean of stored tensors, in any float type.
//
// It works through one window of elements at a time, and adds one source after another to
// that, so its memory depends on neither the size of the tensors nor the number of sources.
package blend

import (
	"context"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/numbers"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/shards"
	"github.com/ckpt/ckpt/tensor"
)

// windowElements is large enough that few chunks of a checkpoint are read twice.
const windowElements = 4 << 20

// A Tensor is the mean of its sources. With one source it is only converted.
type Tensor struct {
	Name     string
	From, To string // dtypes for which numbers.IsWideFloat holds
	Elements int64
	Sources  []Source
}

// A Source is a stored tensor or, if that is nil, a stream of one's bytes.
type Source struct {
	Stored *tensor.Stored
	Open   func(context.Context) (data io.Reader, stop func())
}

// A segment is the elements of one tensor within a window.
type segment struct {
	*Tensor
	first, count int64
	at           int64 // in the window
}

// Write writes the tensors one after another. All must have equally many sources.
func Write(ctx context.Context, w io.Writer, tensors []*Tensor) error {
	var total int64
	for _, t := range tensors {
		total += t.Elements + alignment
	}
	size := min(total, windowElements)
	b := &blender{sums: numbers.NewSums(size), buffer: mem.Aligned(int(8 * size)), streams: map[*Source]stream{}}
	defer b.stopStreams()
	var window []segment
	var used int64
	for _, t := range tensors {
		for first := int64(0); first < t.Elements; {
			s := segment{t, first, min(t.Elements-first, size-used), used}
			window, first, used = append(window, s), first+s.count, (used+s.count+alignment-1)&^(alignment-1)
			if used >= size {
				if err := b.write(ctx, w, window); err != nil {
					return err
				}
				window, used = window[:0], 0
			}
		}
	}
	return b.write(ctx, w, window)
}

// alignment is in elements. It lets a segment of any type follow one of any other.
const alignment = 4

type blender struct {
	sums    *numbers.Sums
	buffer  []byte
	streams map[*Source]stream
}

type stream struct {
	io.Reader
	stop func()
}

func (b *blender) stopStreams() {
	for _, s := range b.streams {
		s.stop()
	}
}

func (b *blender) write(ctx context.Context, w io.Writer, window []segment) error {
	if len(window) == 0 {
		return nil
	}
	b.sums.Clear()
	for source := range window[0].Sources {
		data, err := b.read(ctx, window, source)
		if err != nil {
			return err
		}
		for i, s := range window {
			b.sums.Add(s.at, s.From, data[i])
		}
	}
	for _, s := range window {
		data := b.buffer[:s.count*sizeOf(s.To)]
		if !b.sums.Mean(s.at, len(s.Sources), s.To, data) {
			return fmt.Errorf("%s has a value that is too large for %s", s.Name, s.To)
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
	}
	return nil
}

func sizeOf(dtype string) int64 { return int64(numbers.Types[dtype].Size) }

// read fetches stored tensors together, so that small ones that share a chunk fetch it once.
func (b *blender) read(ctx context.Context, window []segment, source int) (data [][]byte, err error) {
	var blocks []tensor.Block
	free := b.buffer
	for _, s := range window {
		size := s.count * sizeOf(s.From)
		own := free[:size]
		data, free = append(data, own), free[min(int64(len(free)), (size+7)&^7):]
		if stored := s.Sources[source].Stored; stored != nil {
			blocks = appendBlocks(blocks, stored, s, own)
		} else if err := b.readStream(ctx, &s.Sources[source], s, own); err != nil {
			return nil, err
		}
	}
	return data, tensor.Read(ctx, blocks...)
}

func (b *blender) readStream(ctx context.Context, source *Source, s segment, data []byte) error {
	if s.first == 0 {
		r, stop := source.Open(ctx)
		b.streams[source] = stream{r, stop}
	}
	_, err := io.ReadFull(b.streams[source], data)
	if s.first+s.count == s.Elements {
		b.streams[source].stop()
		delete(b.streams, source)
	}
	return err
}

// appendBlocks covers a segment, which may start and end within a row, with the fewest boxes.
func appendBlocks(blocks []tensor.Block, t *tensor.Stored, s segment, data []byte) []tensor.Block {
	if s.count == s.Elements {
		return append(blocks, tensor.Block{From: t, Data: data})
	}
	for first, end := s.first, s.first+s.count; first < end; {
		box := largestBox(t.Shape, first, end-first)
		size := box.Volume() * sizeOf(s.From)
		blocks = append(blocks, tensor.Block{From: t, Offset: box.Offset, Shape: box.Shape, Data: data[:size]})
		first, data = first+box.Volume(), data[size:]
	}
	return blocks
}

// largestBox returns the box of the most consecutive elements from first on, up to limit.
func largestBox(shape []int64, first, limit int64) shards.Box {
	box := shards.Box{Offset: make([]int64, len(shape)), Shape: make([]int64, len(shape))}
	for axis := len(shape) - 1; axis >= 0; axis-- {
		box.Offset[axis], first = first%shape[axis], first/shape[axis]
		box.Shape[axis] = max(1, min(shape[axis]-box.Offset[axis], limit))
		if box.Shape[axis] < shape[axis] {
			limit = 0
		}
		limit /= shape[axis]
	}
	return box
}

package infile

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/shards"
)

// A View is a box of an array, whose elements lie in a file at fixed distances.
type View struct {
	shards.Box
	File File
	// Start is where the first element lies. Strides count elements, and may be 0.
	Start   int64
	Strides []int64
}

// A Mosaic is an array that views fill, each element exactly once.
type Mosaic struct {
	Shape       []int64
	ElementSize int64
	Views       []View
}

// Check fails unless the views fill the array. It drops those that repeat another's box.
func (m *Mosaic) Check() error {
	slices.SortStableFunc(m.Views, func(a, b View) int { return a.Compare(b.Box) })
	m.Views = slices.CompactFunc(m.Views, func(a, b View) bool { return a.Equal(b.Box) })
	var tiling shards.Tiling
	for _, view := range m.Views {
		if !view.IsInside(m.Shape) {
			return fmt.Errorf("its piece of shape %v at %v is not within %v", view.Shape, view.Offset, m.Shape)
		}
		tiling.Add(view.Box)
	}
	if !tiling.Fills(shards.Whole(m.Shape)) {
		return fmt.Errorf("its pieces overlap or leave a gap in %v", m.Shape)
	}
	return nil
}

// Copy writes the array in row-major order, through two blocks of memory whatever its size
// and strides. Each write holds whole elements.
func (m *Mosaic) Copy(ctx context.Context, w io.Writer) error {
	block := mem.GetBlock()
	defer mem.PutBlock(block)
	for slab := range shards.Slabs(m.Shape, 8*m.ElementSize, mem.BlockSize) {
		data := block[:slab.Volume()*m.ElementSize]
		for _, view := range m.Views {
			if err := cmp.Or(ctx.Err(), view.fill(data, slab, m.ElementSize)); err != nil {
				return err
			}
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
	}
	return nil
}

// An axis is a count of elements, and the bytes between two of them in the file and in memory.
type axis struct{ count, from, to int64 }

// fill puts what v has of a slab into the slab's memory.
func (v View) fill(data []byte, slab shards.Box, elementSize int64) error {
	both := v.Intersect(slab)
	if both.Volume() == 0 {
		return nil
	}
	var axes []axis
	from, to, step := v.Start, int64(0), elementSize
	for i, count := range slices.Backward(both.Shape) {
		from += (both.Offset[i] - v.Offset[i]) * v.Strides[i] * elementSize
		to += (both.Offset[i] - slab.Offset[i]) * step
		if count > 1 {
			axes = append(axes, axis{count, v.Strides[i] * elementSize, step})
		}
		step *= slab.Shape[i]
	}
	slices.SortStableFunc(axes, func(a, b axis) int { return cmp.Compare(b.from, a.from) })
	// Elements that follow each other on both sides move as one.
	run := elementSize
	for last := len(axes) - 1; last >= 0 && axes[last].from == run && axes[last].to == run; last-- {
		run, axes = run*axes[last].count, axes[:last]
	}
	return v.File.Read(func(file io.ReaderAt) error {
		if len(axes) == 0 {
			return ReadFull(file, data[to:][:run], from)
		}
		g := gatherer{file: file, run: run, scratch: mem.GetBlock()}
		defer mem.PutBlock(g.scratch)
		return g.gather(data[to:], from, axes)
	})
}

// A gatherer reads runs of bytes that are scattered over a file.
type gatherer struct {
	file    io.ReaderAt
	run     int64
	scratch []byte
}

// gather halves the axis with the widest steps, until one read fetches little that is not wanted.
func (g *gatherer) gather(data []byte, from int64, axes []axis) error {
	const cheapRead, mostWaste = 4 << 10, 8
	for len(axes) > 0 && axes[0].count == 1 {
		axes = axes[1:]
	}
	if len(axes) == 0 {
		return ReadFull(g.file, data[:g.run], from)
	}
	span, wanted := g.run, g.run
	for _, a := range axes {
		span, wanted = span+(a.count-1)*a.from, wanted*a.count
	}
	if span <= min(int64(len(g.scratch)), max(cheapRead, mostWaste*wanted)) {
		err := ReadFull(g.file, g.scratch[:span], from)
		scatter(data, g.scratch, axes, g.run)
		return err
	}
	widest := axes[0]
	defer func() { axes[0] = widest }()
	half := widest.count / 2
	axes[0].count = half
	if err := g.gather(data, from, axes); err != nil {
		return err
	}
	axes[0].count = widest.count - half
	return g.gather(data[half*widest.to:], from+half*widest.from, axes)
}

func scatter(to, from []byte, axes []axis, run int64) {
	a := axes[0]
	for i := range a.count {
		if len(axes) == 1 {
			copy(to[i*a.to:][:run], from[i*a.from:])
		} else {
			scatter(to[i*a.to:], from[i*a.from:], axes[1:], run)
		}
	}
}

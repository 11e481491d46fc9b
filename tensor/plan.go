package tensor

import (
	"context"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/internal/shards"
)

const parallelFiles = 16

// A plan gathers ranges by file, so that a chunk shared by many is fetched once.
type plan struct {
	ranges map[*checkpoint.StoredFile][]checkpoint.Range
	// unplaced is what is wanted of ranks whose lists of shards may not have been read yet.
	unplaced map[*holder][]extract
}

func newPlan() *plan {
	return &plan{map[*checkpoint.StoredFile][]checkpoint.Range{}, map[*holder][]extract{}}
}

// An extract is the part of a stored box that goes to the memory of a wanted one.
type extract struct {
	tensor       *Stored
	stored, want shards.Box
	data         []byte
}

func (p *plan) addBlock(b Block) error {
	t := b.From
	switch {
	case b.Offset != nil:
		return p.add(t, shards.Box{Offset: b.Offset, Shape: b.Shape}, b.Data)
	case t.cut != nil:
		return p.add(t, shards.Whole(t.Shape), b.Data)
	}
	p.ranges[t.file] = append(p.ranges[t.file], checkpoint.Range{Offset: t.position, Data: b.Data})
	return nil
}

// add plans to fill data with a box of t.
func (p *plan) add(t *Stored, want shards.Box, data []byte) error {
	if t.cut == nil {
		p.addRanges(t.place, extract{t, shards.Whole(t.Shape), want, data})
		return nil
	}
	pieces, err := t.piecesFilling(want)
	for _, piece := range pieces {
		h := t.holders[piece.Holder]
		p.unplaced[h] = append(p.unplaced[h], extract{t, piece.Box, want, data})
	}
	return err
}

// piecesFilling returns pieces that have each element of want exactly once.
func (t *Stored) piecesFilling(want shards.Box) ([]shards.Piece, error) {
	pieces := t.cut.Overlapping(want)
	if i := slices.IndexFunc(pieces, func(p shards.Piece) bool { return p.Equal(want) }); i >= 0 {
		return pieces[i : i+1], nil
	}
	tiling := tile(pieces, want)
	if tiling.Elements > want.Volume() {
		// The first release let shards overlap, and read them if they agreed within the box.
		compare := func(a, b shards.Piece) int { return a.Intersect(want).Compare(b.Intersect(want)) }
		slices.SortStableFunc(pieces, compare)
		pieces = slices.CompactFunc(pieces, func(a, b shards.Piece) bool { return compare(a, b) == 0 })
		tiling = tile(pieces, want)
	}
	if missing := want.Volume() - tiling.Elements; missing > 0 {
		return nil, incompatible.Errorf("the shards of tensor %q lack %d of the elements wanted", t.Name, missing)
	}
	if !tiling.Fills(want) {
		return nil, incompatible.Errorf("the shards of tensor %q overlap", t.Name)
	}
	return pieces, nil
}

func tile(pieces []shards.Piece, want shards.Box) (tiling shards.Tiling) {
	for _, piece := range pieces {
		tiling.Add(piece.Intersect(want))
	}
	return tiling
}

func (p *plan) addRanges(at place, e extract) {
	both := e.stored.Intersect(e.want)
	if both.Volume() == 0 {
		return
	}
	bits := safetensors.Bits(string(e.tensor.DType))
	eachRun(both, e.stored, e.want, func(from, to, length int64) {
		p.ranges[at.file] = append(p.ranges[at.file], checkpoint.Range{Offset: at.position + from*bits/8, Data: e.data[to*bits/8:][:length*bits/8]})
	})
}

// locate finds where the wanted shards lie. It reads the lists of only the ranks that hold them.
func (p *plan) locate(ctx context.Context) error {
	holders := slices.Collect(maps.Keys(p.unplaced))
	err := parallel.Each(ctx, parallelFiles, len(holders), func(ctx context.Context, i int) error {
		return holders[i].readPlaces(ctx)
	})
	if err != nil {
		return err
	}
	for h, extracts := range p.unplaced {
		for _, e := range extracts {
			p.addRanges(h.placeOf(e.tensor.Name, e.stored), e)
		}
	}
	clear(p.unplaced)
	return nil
}

func (p *plan) run(ctx context.Context) error {
	if err := p.locate(ctx); err != nil {
		return err
	}
	files := slices.Collect(maps.Keys(p.ranges))
	return parallel.Each(ctx, parallelFiles, len(files), func(ctx context.Context, i int) error {
		return files[i].Read(ctx, p.ranges[files[i]]...)
	})
}

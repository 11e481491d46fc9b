package dataset

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/rowrule"
)

// A pass is the examples of some files, in the order of training.
type pass struct {
	options  Options
	files    []*file
	order    []example
	checksum uint64
}

type example struct{ file, index int32 }

func loadPass(ctx context.Context, fsys fs.FS, names []string, options Options) (*pass, error) {
	p := &pass{options: options, files: make([]*file, len(names))}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, name := range names {
		group.Go(func() (err error) {
			p.files[i], err = loadFile(ctx, fsys, name, options)
			if err != nil {
				return fmt.Errorf("read %q in %s: %w", name, fsys, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i, f := range p.files {
		p.checksum = rowrule.Mix(p.checksum + f.checksum)
		for index := range f.examples {
			p.order = append(p.order, example{int32(i), int32(index)})
		}
	}
	if len(p.order) == 0 {
		return nil, fmt.Errorf("%q in %s: the pass has no examples", names, fsys)
	}
	for slot, name := range options.Sparse {
		if !slices.ContainsFunc(p.files, func(f *file) bool { return f.hasSlot[slot] }) {
			return nil, fmt.Errorf("%q in %s: no example of the pass has the slot %q%s", names, fsys, name, adviseSwap(p.files[0].swapped[slot]))
		}
	}
	return p, nil
}

func loadFile(ctx context.Context, fsys fs.FS, name string, options Options) (*file, error) {
	r, err := fsys.Open(ctx, name, 0, -1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return parse(r, options)
}

// shuffle gives the same order in every release, since math/rand/v2 promises that.
func (p *pass) shuffle(seed uint64, number int) {
	rand.New(rand.NewPCG(seed, uint64(number))).Shuffle(len(p.order), func(i, j int) {
		p.order[i], p.order[j] = p.order[j], p.order[i]
	})
}

// share returns this worker's examples of the batch that starts at start, and the batch's end.
func (p *pass) share(start int) (own []example, end int) {
	end = start + min(p.options.BatchSize, len(p.order)-start)
	all, worker, workers := p.order[start:end], p.options.Worker, max(p.options.Workers, 1)
	return all[len(all)*worker/workers : len(all)*(worker+1)/workers], end
}

// keysFrom returns the keys of this worker's batches from start on.
func (p *pass) keysFrom(start int) (keys []uint64) {
	slots := len(p.options.Sparse)
	for start < len(p.order) {
		var own []example
		own, start = p.share(start)
		for _, e := range own {
			f, first := p.files[e.file], int(e.index)*slots
			keys = append(keys, f.keys[f.keyEnds[first]:f.keyEnds[first+slots]]...)
		}
	}
	return keys
}

// A Batch is some examples, slot by slot in the order of the [Options].
type Batch struct {
	// Len is the number of examples. A worker's share of a pass's last batch may be empty.
	Len int
	// Keys has each sparse slot's keys, of one example after another, as a cache takes them.
	// Lengths says how many of them each example has.
	Keys    [][]uint64
	Lengths [][]int
	// Dense has Width floats for each example.
	Dense [][]float32
}

func (p *pass) batchOf(examples []example) Batch {
	slots := len(p.options.Sparse)
	b := Batch{Len: len(examples), Keys: make([][]uint64, slots), Lengths: make([][]int, slots), Dense: make([][]float32, len(p.options.Dense))}
	for _, e := range examples {
		f := p.files[e.file]
		ends := f.keyEnds[int(e.index)*slots:]
		for slot := range slots {
			keys := f.keys[ends[slot]:ends[slot+1]]
			b.Keys[slot], b.Lengths[slot] = append(b.Keys[slot], keys...), append(b.Lengths[slot], len(keys))
		}
		floats := f.floats[int(e.index)*(len(f.floats)/f.examples):]
		for i, slot := range p.options.Dense {
			b.Dense[i], floats = append(b.Dense[i], floats[:slot.Width]...), floats[slot.Width:]
		}
	}
	return b
}

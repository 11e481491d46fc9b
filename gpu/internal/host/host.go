// Package host is the back end that keeps a pass in main memory.
package host

import (
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// keysPerThread is the least work that repays waking another thread.
const keysPerThread = 2048

// An Engine has one shard, which all its threads share.
type Engine struct {
	config      engine.Config
	memoryLimit int64
	mergers     []merger // one for each thread
}

// New returns an engine. A memory limit of 0 is none.
func New(config engine.Config, threads int, memoryLimit int64) *Engine {
	return &Engine{config: config, memoryLimit: memoryLimit, mergers: make([]merger, threads)}
}

// Shards implements engine.Engine.
func (e *Engine) Shards() int { return 1 }

// Close implements engine.Engine.
func (e *Engine) Close() error { return nil }

// A bucket of the index is empty while its key is 0.
type bucket struct {
	key uint64
	row uint32
}

type pass struct {
	*Engine
	width  int    // floats in a row
	memory []byte // holds the index and the cells

	index []bucket
	// Each row is preceded by its place, so that one cache miss fetches both.
	// cells and places are the same memory.
	cells  []float32
	places []uint32

	batch batch
}

// NewPass implements engine.Engine.
func (e *Engine) NewPass(shards [][]uint64) (engine.Pass, error) {
	keys := shards[0]
	p := &pass{Engine: e, width: e.config.Rule.RowWidth()}
	buckets := engine.Buckets(len(keys))
	need := buckets*int(unsafe.Sizeof(bucket{})) + len(keys)*(p.width+1)*4
	if e.memoryLimit > 0 && int64(need) > e.memoryLimit {
		return nil, engine.TooLarge(fmt.Sprintf("a pass of %d keys", len(keys)), "the host", int64(need), e.memoryLimit)
	}
	var err error
	if p.memory, err = mem.Map(need); err != nil {
		return nil, fmt.Errorf("%w for a pass of %d keys: %w", engine.ErrTooLarge, len(keys), err)
	}
	var rest []byte
	p.index, rest = engine.Carve[bucket](p.memory, buckets)
	p.cells, _ = engine.Carve[float32](rest, len(rest)/4)
	p.places, _ = engine.Carve[uint32](rest, len(rest)/4)
	row := uint32(0)
	for block := range slices.Chunk(keys, blockKeys) {
		p.prefetchBuckets(block)
		for _, key := range block {
			*p.probe(key) = bucket{key, row}
			row++
		}
	}
	return p, nil
}

func (p *pass) row(row uint32) []float32 { return p.cells[int(row)*(p.width+1)+1:][:p.width] }

// place is 0, or during a push 1 + the index of the row's update in its merger.
func (p *pass) place(row uint32) *uint32 { return &p.places[int(row)*(p.width+1)] }

// probe returns the bucket that holds key, or the empty one where it belongs.
func (p *pass) probe(key uint64) *bucket {
	for at := engine.Home(key, len(p.index)); ; {
		if b := &p.index[at]; b.key == key || b.key == 0 {
			return b
		}
		if at++; at == len(p.index) {
			at = 0
		}
	}
}

func (p *pass) Write(_, first int, rows []float32) error {
	for i := range len(rows) / p.width {
		copy(p.row(uint32(first+i)), rows[i*p.width:])
	}
	return nil
}

func (p *pass) Read(_, first int, rows []float32) error {
	for i := range len(rows) / p.width {
		copy(rows[i*p.width:], p.row(uint32(first+i)))
	}
	return nil
}

func (p *pass) Free() error {
	mem.Unmap(p.memory)
	*p = pass{}
	return nil
}

// threadsFor returns how many threads share a batch of that many keys.
func (e *Engine) threadsFor(keys int) int {
	return max(1, min(len(e.mergers), keys/keysPerThread))
}

// parallel runs work for each thread, and returns the smallest fault.
func parallel(threads int, work func(thread int) engine.Fault) engine.Fault {
	faults := make([]engine.Fault, threads)
	var others sync.WaitGroup
	for thread := 1; thread < threads; thread++ {
		others.Go(func() { faults[thread] = work(thread) })
	}
	faults[0] = work(0)
	others.Wait()
	return slices.Min(faults)
}

// Package host is the back end that keeps a pass in main memory.
//
// A pass is far larger than the processor's caches, so most time goes to waiting
// for memory. Go has no prefetch instruction, but a loop of independent loads has
// the same effect, because its misses overlap. So each step works on a block of
// keys, after such a loop has fetched what the block needs.
package host

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

const (
	blockKeys = 256
	// keysPerThread is the least work that repays waking another thread.
	keysPerThread = 2048
)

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

// A row's record starts with these words, so that one miss fetches them all.
const (
	keyLow = iota
	keyHigh
	placeWord // 0, or during a push 1 + the index of the row's update in its merger
	headerWords
)

type pass struct {
	*Engine
	memory []byte // holds the index and the records
	index  index

	width, recordWords int
	// The records, seen as both types.
	words  []uint32
	floats []float32

	batch batch
}

// NewPass implements engine.Engine.
func (e *Engine) NewPass(shards [][]uint64) (engine.Pass, error) {
	keys, width := shards[0], e.config.Rule.RowWidth()
	p := &pass{Engine: e, width: width, recordWords: headerWords + width}
	need := 4 * (engine.Buckets(len(keys)) + len(keys)*p.recordWords)
	if e.memoryLimit > 0 && int64(need) > e.memoryLimit {
		return nil, engine.TooLarge(fmt.Sprintf("a pass of %d keys", len(keys)), "the host", int64(need), e.memoryLimit)
	}
	var err error
	p.memory, err = mem.Map(need)
	if err != nil {
		return nil, fmt.Errorf("%w for a pass of %d keys: %w", engine.ErrTooLarge, len(keys), err)
	}
	p.words, _ = engine.Carve[uint32](p.memory, len(keys)*p.recordWords)
	floats, rest := engine.Carve[float32](p.memory, len(p.words))
	buckets, _ := engine.Carve[uint32](rest, engine.Buckets(len(keys)))
	p.floats, p.index = floats, buildIndex(buckets, keys)
	for row, key := range keys {
		p.words[row*p.recordWords+keyLow], p.words[row*p.recordWords+keyHigh] = uint32(key), uint32(key>>32)
	}
	return p, nil
}

func (p *pass) key(row uint32) uint64 {
	header := p.words[int(row)*p.recordWords:][:headerWords]
	return uint64(header[keyLow]) | uint64(header[keyHigh])<<32
}

func (p *pass) place(row uint32) *uint32 { return &p.words[int(row)*p.recordWords+placeWord] }

func (p *pass) row(row uint32) []float32 {
	return p.floats[int(row)*p.recordWords+headerWords:][:p.width]
}

// prefetch reads both ends of each record, which often lie in different cache
// lines. It returns what it read and is not inlined, so that the loads are kept.
//
//go:noinline
func (p *pass) prefetch(rows []uint32) (sum uint32) {
	for _, row := range rows {
		if row != noRow {
			start := int(row) * p.recordWords
			sum += p.words[start] + p.words[start+p.recordWords-1]
		}
	}
	return sum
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

// parallel runs each thread's work, and returns the smallest fault. Whoever is
// free takes the next share, so a thread that is slow to wake delays nothing.
func parallel(threads int, work func(thread int) engine.Fault) engine.Fault {
	faults := make([]engine.Fault, threads)
	var taken atomic.Int64
	var shares sync.WaitGroup
	shares.Add(threads)
	help := func() {
		for thread := int(taken.Add(1)) - 1; thread < threads; thread = int(taken.Add(1)) - 1 {
			faults[thread] = work(thread)
			shares.Done()
		}
	}
	for range threads - 1 {
		go help()
	}
	help()
	shares.Wait()
	return slices.Min(faults)
}

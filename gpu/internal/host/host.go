// Package host is the back end that keeps a pass in main memory.
//
// A pass is far larger than the processor's caches, so most time goes to waiting
// for memory. So each step works on a block of keys, and first prefetches what the
// whole block needs.
package host

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/prefetch"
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
	// spare is the memory of the last pass. Using it again spares the next a fault for every page.
	spare    []byte
	isClosed bool
}

// New returns an engine. A memory limit of 0 is none.
func New(config engine.Config, threads int, memoryLimit int64) *Engine {
	return &Engine{config: config, memoryLimit: memoryLimit, mergers: make([]merger, threads)}
}

// Shards implements engine.Engine.
func (e *Engine) Shards() int { return 1 }

// Close implements engine.Engine.
func (e *Engine) Close() error {
	e.keepSpare(nil)
	e.isClosed = true
	return nil
}

func (e *Engine) keepSpare(memory []byte) {
	if e.spare != nil {
		mem.Unmap(e.spare)
	}
	e.spare = memory
}

// memoryFor returns at least need bytes, with arbitrary contents.
func (e *Engine) memoryFor(need int) ([]byte, error) {
	if memory := e.spare; need <= len(memory) && len(memory) <= need+need/4 {
		e.spare = nil
		return memory, nil
	}
	e.keepSpare(nil)
	return mem.Map(need + need/8) // passes vary a little, and what is never touched costs nothing
}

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
	p.memory, err = e.memoryFor(need)
	if err != nil {
		return nil, fmt.Errorf("%w for a pass of %d keys: %w", engine.ErrTooLarge, len(keys), err)
	}
	p.words, _ = engine.Carve[uint32](p.memory, len(keys)*p.recordWords)
	floats, rest := engine.Carve[float32](p.memory, len(p.words))
	buckets, _ := engine.Carve[uint32](rest, engine.Buckets(len(keys)))
	clear(buckets)
	p.floats, p.index = floats, buildIndex(buckets, keys)
	for row, key := range keys {
		header := p.words[row*p.recordWords:][:headerWords]
		header[keyLow], header[keyHigh], header[placeWord] = uint32(key), uint32(key>>32), 0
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

// prefetch starts the rows' records on their way into the cache.
func (p *pass) prefetch(rows []uint32) {
	bytes := uintptr(4 * min(p.recordWords, 32))
	for _, row := range rows {
		if row != noRow {
			prefetch.Span(unsafe.Pointer(&p.words[int(row)*p.recordWords]), bytes)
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
	p.keepSpare(p.memory)
	if p.isClosed {
		p.keepSpare(nil)
	}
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

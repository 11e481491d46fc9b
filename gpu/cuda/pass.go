package cuda

import (
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

type pass struct {
	*cluster
	rowWidth int
	tables   []table // one for each shard
}

// A table is one device's part of a pass, in a single allocation that starts
// with the index.
type table struct {
	buckets              int
	index, rows, leaders driver.Pointer
}

func (c *cluster) NewPass(keys [][]uint64) (engine.Pass, error) {
	p := &pass{cluster: c, rowWidth: c.config.Rule.RowWidth(), tables: make([]table, len(c.shards))}
	total := engine.Total(engine.Counts(keys))
	for _, s := range c.shards {
		what := fmt.Sprintf("a pass of %d keys", total)
		if len(c.shards) > 1 {
			what += fmt.Sprintf(", %d of them here,", len(keys[s.number]))
		}
		if err := p.allocate(s, len(keys[s.number]), what); err != nil {
			return nil, errors.Join(err, p.Free())
		}
	}
	err := c.each(func(s *shard, op *driver.Op) {
		t, keys := p.tables[s.number], keys[s.number]
		op.Fill(t.index, noneByte, t.buckets*bucketBytes)
		op.Fill(t.leaders, noneByte, len(keys)*4)
		op.Upload(t.rows, mem.Bytes(keys)) // the rows come later, so the keys borrow their space
		op.Launch("build_index", s.grid(len(keys), 1), t.index, uint64(t.buckets), t.rows, uint64(len(keys)))
	})
	if err != nil {
		return nil, errors.Join(err, p.Free())
	}
	return p, nil
}

func (p *pass) allocate(s *shard, rows int, what string) error {
	buckets := engine.Buckets(rows)
	indexBytes, rowBytes := buckets*bucketBytes, rows*p.rowWidth*4
	need := indexBytes + rowBytes + rows*4
	if p.memoryLimit > 0 && int64(need) > p.memoryLimit {
		return engine.TooLarge(what, s.name(), int64(need), p.memoryLimit)
	}
	memory, err := s.alloc(need, what)
	p.tables[s.number] = table{
		buckets: buckets,
		index:   memory,
		rows:    memory + uint64(indexBytes),
		leaders: memory + uint64(indexBytes+rowBytes),
	}
	return err
}

// alloc returns device memory, or 0 and an error that says how much what needs.
func (s *shard) alloc(bytes int, what string) (memory driver.Pointer, err error) {
	var available int64
	err = s.Do(func(op *driver.Op) {
		available = op.Available()
		memory = op.Alloc(bytes)
	})
	if driver.Is(err, driver.OutOfMemory) {
		return 0, engine.TooLarge(what, s.name(), int64(bytes), available)
	}
	return memory, err
}

func (s *shard) name() string { return fmt.Sprintf("CUDA device %d", s.Ordinal) }

func (p *pass) Write(shard, first int, rows []float32) error {
	return p.shards[shard].Do(func(op *driver.Op) { op.Upload(p.row(shard, first), mem.Bytes(rows)) })
}

func (p *pass) Read(shard, first int, rows []float32) error {
	return p.shards[shard].Do(func(op *driver.Op) { op.Download(mem.Bytes(rows), p.row(shard, first)) })
}

func (p *pass) row(shard, row int) driver.Pointer {
	return p.tables[shard].rows + uint64(row*p.rowWidth*4)
}

func (p *pass) Free() error {
	return p.each(func(s *shard, op *driver.Op) {
		op.Sync()
		op.Free(p.tables[s.number].index)
	})
}

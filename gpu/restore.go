package gpu

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
)

// Restore implements [checkpoint.Snapshotter]. The cache resumes the pass that
// was open, if there was one, whatever back end and device count saved it. Its
// queue is emptied. A pass that is open now stays until the load has succeeded,
// so both must fit in memory.
//
// The pass of a group, or of a lone cache, resumes on a group of any size or on a lone cache.
func (c *Cache) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return nil, errClosed
	}
	open, err := c.findOpenShares(src)
	if err != nil {
		return nil, err
	}
	var staged *pass
	if len(open.shares) > 0 {
		staged, err = c.restorePass(ctx, open.shares)
		if err != nil {
			return nil, err
		}
		staged.ending = open.ending
	}
	// Neither step can report a failure to free. That takes a broken driver,
	// which fails the next call too.
	finish := func(apply bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if apply && !c.isClosed() {
			c.clearQueue()
			_ = c.replacePass(staged)
			if c.group != nil {
				c.group.StartPass(open.pushes)
			}
		} else if staged != nil {
			_ = staged.rows.Free()
		}
	}
	return &checkpoint.Staged{Apply: func() { finish(true) }, Discard: func() { finish(false) }}, nil
}

// restorePass deals this cache's rows of the saved shares out to its shards.
func (c *Cache) restorePass(ctx context.Context, shares []*checkpoint.Share) (*pass, error) {
	var saved *savedPass
	for _, share := range shares {
		more, err := readSavedPass(ctx, share, c.config.Rule.RowWidth())
		if err != nil {
			return nil, err
		}
		if c.group == nil && len(shares) == 1 {
			saved = more
			break
		}
		saved = cmp.Or(saved, &savedPass{width: more.width})
		saved.take(more, func(key uint64) bool { return c.group == nil || ps.ServerOf(key, c.workers) == c.worker })
	}
	keys := shardDistinct(saved.keys, c.shards)
	if engine.Total(engine.Counts(keys)) != len(saved.keys) {
		return nil, incompatible.Errorf("the pass holds a repeated key or key 0")
	}
	origins := make([][]int, c.shards) // where each shard's keys are in saved
	for i, key := range saved.keys {
		shard := engine.ShardOf(key, c.shards)
		origins[shard] = append(origins[shard], i)
	}
	return c.newPass(ctx, keys, nil, func(_ context.Context, s *shard, start, end int, fetched []float32) ([]float32, error) {
		current := make([]float32, 0, len(fetched))
		for i, origin := range origins[s.number][start:end] {
			before, now := saved.rows(origin)
			copy(fetched[i*saved.width:], before)
			current = append(current, now...)
		}
		return current, nil
	})
}

// A savedPass is the contents of a snapshot's files.
type savedPass struct {
	width            int
	keys             []uint64
	fetched, trained []float32
	trainedAt        []int // for each key: 0, or 1 + its row in trained
}

// rows returns the row of keys[i] as it was fetched and as it is now.
func (s *savedPass) rows(i int) (fetched, current []float32) {
	fetched = s.fetched[i*s.width:][:s.width]
	if at := s.trainedAt[i]; at > 0 {
		return fetched, s.trained[(at-1)*s.width:][:s.width]
	}
	return fetched, fetched
}

// take adds the rows of another share whose keys are wanted.
func (s *savedPass) take(from *savedPass, isWanted func(key uint64) bool) {
	for i, key := range from.keys {
		if !isWanted(key) {
			continue
		}
		fetched, current := from.rows(i)
		trainedAt := 0
		if from.trainedAt[i] > 0 {
			s.trained = append(s.trained, current...)
			trainedAt = len(s.trained) / s.width
		}
		s.keys, s.fetched, s.trainedAt = append(s.keys, key), append(s.fetched, fetched...), append(s.trainedAt, trainedAt)
	}
}

func readSavedPass(ctx context.Context, share *checkpoint.Share, width int) (*savedPass, error) {
	full := share
	for full.Base != nil {
		full = full.Base
	}
	s := &savedPass{width: width}
	var changed []uint64
	var group errgroup.Group
	group.Go(func() error { return readArray(ctx, full, keysFile, &s.keys) })
	group.Go(func() error { return readArray(ctx, full, fetchedFile, &s.fetched) })
	group.Go(func() error { return readArray(ctx, share, changedFile, &changed) })
	group.Go(func() error { return readArray(ctx, share, trainedFile, &s.trained) })
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if len(s.fetched) != len(s.keys)*width || len(s.trained) != len(changed)*width {
		return nil, incompatible.Errorf("the files of the pass disagree on the number of rows")
	}
	s.trainedAt = make([]int, len(s.keys))
	for row, i := range changed {
		if i >= uint64(len(s.keys)) {
			return nil, incompatible.Errorf("changed row %d is not among the %d of the pass", i, len(s.keys))
		}
		s.trainedAt[i] = 1 + row
	}
	return s, nil
}

func readArray[T any](ctx context.Context, share *checkpoint.Share, name string, array *[]T) error {
	i := slices.IndexFunc(share.Files, func(file *checkpoint.StoredFile) bool { return file.Name() == name })
	size := int64(mem.SizeOf[T]())
	if i < 0 || share.Files[i].Size()%size != 0 {
		return incompatible.Errorf("file %q of the pass is missing or has an odd size", name)
	}
	*array = make([]T, share.Files[i].Size()/size)
	if err := share.Files[i].Read(ctx, checkpoint.Range{Data: mem.Bytes(*array)}); err != nil {
		return fmt.Errorf("read cached pass: %w", err)
	}
	return nil
}

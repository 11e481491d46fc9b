package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
)

// rivals are three writers, two pruners, a reader and a pinner that race for one root.
type rivals struct {
	*scheduler
	t     *testing.T
	store fs.FS

	// What callers have been promised so far.
	acknowledged atomic.Int64
	committed    sync.Map
	pinned       []int64
	// Of the writers that have opened, the first superseded did so before another
	// even began to.
	opens, superseded atomic.Int64
}

// start runs body three times over, each time as a new process.
func (s *rivals) start(name string, body func(ctx context.Context, fsys fs.FS, rng *rand.Rand)) {
	rng := s.newRand()
	s.spawn(func() {
		for life := range 3 {
			body(s.t.Context(), s.connect(&process{name: fmt.Sprint(name, ".", life)}, s.store), rng)
		}
	})
}

func (s *rivals) write(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	options := keepLast(1 + rng.IntN(2))
	options.Deltas, options.Incremental, options.MaxChain = rng.IntN(2) == 0, rng.IntN(2) == 0, 3
	opensBefore := s.opens.Load()
	tr, err := openTrainer(ctx, fsys, options)
	if err != nil {
		return
	}
	opens := s.opens.Add(1)
	s.superseded.Store(max(s.superseded.Load(), opensBefore))
	for range 1 + rng.IntN(4) {
		superseded := s.superseded.Load() >= opens
		info, err := tr.save(ctx, rng.Int64N(1e6))
		if err == nil {
			assert.False(s.t, superseded, "a fenced writer committed %d", info.Number)
			s.committed.Store(info.Number, true)
			s.acknowledged.Store(max(s.acknowledged.Load(), info.Number))
		}
	}
}

func (s *rivals) read(ctx context.Context, fsys fs.FS, _ *rand.Rand) {
	for range 3 {
		promised := s.acknowledged.Load()
		info, err := load(ctx, fsys, checkpoint.Newest)
		if errors.Is(err, errInjected) || promised == 0 && errors.Is(err, checkpoint.ErrNoCheckpoint) {
			continue
		}
		if assert.NoError(s.t, err) {
			assert.GreaterOrEqual(s.t, info.Number, promised, "an acknowledged save is lost")
			assert.Empty(s.t, info.Skipped)
		}
	}
}

func (s *rivals) prune(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	for range 2 {
		_, err := checkpoint.Store{FS: fsys}.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{SkipVerify: rng.IntN(2) == 0})
		if !errors.Is(err, errInjected) && !errors.Is(err, fs.ErrNotExist) {
			assert.NoError(s.t, err)
		}
	}
}

func (s *rivals) pin(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	s.read(ctx, fsys, rng)
	if n := s.acknowledged.Load(); n > 0 && (checkpoint.Store{FS: fsys}).Pin(ctx, n) == nil {
		s.pinned = append(s.pinned, n)
	}
}

// raceRivals reports whether anything was committed.
func raceRivals(t *testing.T, schedule *scheduler, store fs.FS) bool {
	s := &rivals{scheduler: schedule, t: t, store: store}
	s.kills, s.failures, s.sleeps, s.longestSleep = 20, 60, 80, 200*time.Millisecond
	for i := range 3 {
		s.start(fmt.Sprint("writer", i), s.write)
	}
	s.start("pruner0", s.prune)
	s.start("pruner1", s.prune)
	s.start("reader", s.read)
	s.start("pinner", s.pin)
	s.run()

	s.read(t.Context(), store, nil)
	for _, n := range s.pinned {
		_, err := load(t.Context(), store, n)
		require.NoError(t, err, "a pinned checkpoint is lost")
	}
	if _, hasDirs := store.(fs.DirFS); !hasDirs {
		for n := range s.committed.Range {
			if _, err := load(t.Context(), store, n.(int64)); !errors.Is(err, checkpoint.ErrNoCheckpoint) {
				require.NoError(t, err)
			}
		}
		// A stalled publish may have left a manifest without data, which a prune sweeps.
		_, err := checkpoint.Store{FS: store}.Prune(t.Context(), checkpoint.Policy{Last: 100}, checkpoint.PruneOptions{})
		require.NoError(t, err)
	}
	loadableSteps(t, store)
	return s.acknowledged.Load() > 0
}

func TestSimulatedRivals(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		var busy uint64
		count := eachSeed(t, 60, func(seed uint64) {
			simulate(t, seed, func(t *testing.T, s *scheduler) {
				if raceRivals(t, s, newFS()) {
					busy++
				}
			})
		})
		require.GreaterOrEqual(t, busy, count/2, "too few schedules committed anything")
	})
}

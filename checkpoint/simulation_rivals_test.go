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
	"github.com/ckpt/ckpt/trainstatus"
)

// rivals are three writers, two pruners, two evaluators, a reader, a pinner and a remover
// that race for one root.
type rivals struct {
	*scheduler
	store fs.FS

	// What callers have been promised so far.
	acknowledged atomic.Int64
	committed    sync.Map
	pinned       []int64
	scores       sync.Map // a set of givenScore
	// Of the writers that have opened, the first superseded did so before another
	// even began to.
	opens, superseded atomic.Int64
}

// start runs body three times over, each time as a new process.
func (s *rivals) start(name string, body func(ctx context.Context, fsys fs.FS, rng *rand.Rand)) {
	rng := s.newRand()
	s.spawn(func() {
		for life := range 3 {
			p := s.newProcess(fmt.Sprint(name, ".", life))
			body(p.ctx, s.connect(p, s.store), rng)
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
	if rng.IntN(3) == 0 {
		tr.SetMaxInlineBytes(alwaysDetails)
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

type givenScore struct {
	number int64
	name   string
}

// evaluate scores each checkpoint that a watch yields.
func (s *rivals) evaluate(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	store, name := checkpoint.Store{FS: fsys}, fmt.Sprint("score", rng.Uint32())
	var last int64
	promised := s.acknowledged.Load()
	for info, err := range store.Watch(ctx, checkpoint.WatchOptions{Interval: 100 * time.Millisecond, Timeout: 200 * time.Millisecond}) {
		if errors.Is(err, errInjected) || !assert.NoError(s.t, err) {
			return
		}
		assert.Greater(s.t, info.Number, last, "a watch went back, or repeated itself")
		last = info.Number
		if _, err := store.Annotate(ctx, info.Number, trainstatus.Metrics{name: 1}, nil); err == nil {
			s.scores.Store(givenScore{info.Number, name}, true)
		}
	}
	assert.GreaterOrEqual(s.t, last, promised, "a watch missed the newest checkpoint")
}

// remove deletes one that is not the newest, unless that is refused.
func (s *rivals) remove(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	s.read(ctx, fsys, rng)
	if newest := s.acknowledged.Load(); newest > 1 {
		_, _ = checkpoint.Store{FS: fsys}.Remove(ctx, []int64{max(1, newest-1-rng.Int64N(2))}, checkpoint.RemoveOptions{})
	}
}

func (s *rivals) checkScores() {
	infos, err := checkpoint.Store{FS: s.store}.List(s.t.Context())
	require.NoError(s.t, err)
	for key := range s.scores.Range {
		for _, info := range infos {
			if given := key.(givenScore); given.number == info.Number {
				require.Contains(s.t, info.Status.Metrics, given.name, "checkpoint %d has lost an annotation", info.Number)
			}
		}
	}
}

// raceRivals reports whether anything was committed.
func raceRivals(t *testing.T, schedule *scheduler, store fs.FS) bool {
	s := &rivals{scheduler: schedule, store: store}
	s.kills, s.failures, s.sleeps, s.longestSleep = 20, 60, 80, 200*time.Millisecond
	for i := range 3 {
		s.start(fmt.Sprint("writer", i), s.write)
	}
	s.start("pruner0", s.prune)
	s.start("pruner1", s.prune)
	s.start("reader", s.read)
	s.start("pinner", s.pin)
	s.start("evaluator0", s.evaluate)
	s.start("evaluator1", s.evaluate)
	s.start("remover", s.remove)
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
	s.checkScores()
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

package checkpoint_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
)

var (
	firstSeed = flag.Uint64("seed", 0, "first seed of the simulation")
	seedCount = flag.Uint64("seeds", 60, "how many seeds the simulation runs")
)

// A simulation runs writers, pruners, readers and a pinner on the real code. Every
// storage call waits for a seeded scheduler, which lets one go at a time, and may
// fail it, lose its reply, kill its process or put its process to sleep for long.
type simulation struct {
	t     *testing.T
	store fs.FS
	rng   *rand.Rand

	mu      sync.Mutex
	waiting []waitingCall
	running atomic.Int64
	trace   []string

	// What callers have been promised so far.
	acknowledged atomic.Int64
	committed    sync.Map
	pinned       []int64
	// Of the writers that have opened, the first superseded did so before another
	// even began to.
	opens, superseded atomic.Int64
}

type process struct {
	name     string
	dead     bool
	sleepsTo int
}

type waitingCall struct {
	process *process
	label   string
	answer  chan error
}

func (s *simulation) spawn(name string, body func(ctx context.Context, fsys fs.FS, rng *rand.Rand)) {
	rng := rand.New(rand.NewPCG(s.rng.Uint64(), 0))
	s.running.Add(1)
	go func() {
		defer s.running.Add(-1)
		for life := range 3 {
			p := &process{name: fmt.Sprint(name, ".", life)}
			body(s.t.Context(), fstest.Intercept(s.store, func(_ context.Context, call fstest.Call) error {
				w := waitingCall{p, fmt.Sprint(p.name, call), make(chan error)}
				s.mu.Lock()
				s.waiting = append(s.waiting, w)
				s.mu.Unlock()
				return <-w.answer
			}), rng)
		}
	}()
	synctest.Wait()
}

func (s *simulation) schedule() {
	for synctest.Wait(); s.running.Load() > 0; synctest.Wait() {
		now := len(s.trace)
		slices.SortFunc(s.waiting, func(a, b waitingCall) int {
			return cmp.Or(max(a.process.sleepsTo, now)-max(b.process.sleepsTo, now), strings.Compare(a.label, b.label))
		})
		awake := 1
		for awake < len(s.waiting) && s.waiting[awake].process.sleepsTo <= now {
			awake++
		}
		i := s.rng.IntN(awake)
		w := s.waiting[i]
		s.waiting = slices.Delete(s.waiting, i, i+1)

		var err error
		switch roll := s.rng.IntN(1000); {
		case w.process.dead || roll < 2:
			w.process.dead, err = true, errInjected
		case roll < 8:
			err = errInjected
		case roll < 16 || roll < 100 && strings.Contains(w.label, "manifest.json"):
			w.process.sleepsTo = now + s.rng.IntN(1500)
		}
		s.trace = append(s.trace, fmt.Sprint(w.label, err))
		w.answer <- err
	}
}

func (s *simulation) write(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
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

func (s *simulation) read(ctx context.Context, fsys fs.FS, _ *rand.Rand) {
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

func (s *simulation) prune(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	for range 2 {
		_, err := checkpoint.Store{FS: fsys}.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{SkipVerify: rng.IntN(2) == 0})
		if !errors.Is(err, errInjected) && !errors.Is(err, fs.ErrNotExist) {
			assert.NoError(s.t, err)
		}
	}
}

func (s *simulation) pin(ctx context.Context, fsys fs.FS, rng *rand.Rand) {
	s.read(ctx, fsys, rng)
	if n := s.acknowledged.Load(); n > 0 && (checkpoint.Store{FS: fsys}).Pin(ctx, n) == nil {
		s.pinned = append(s.pinned, n)
	}
}

func simulate(t *testing.T, store fs.FS, seed uint64) (trace []string, commits int64) {
	uuid.SetRand(rand.NewChaCha8([32]byte{}))
	defer uuid.SetRand(nil)
	synctest.Test(t, func(t *testing.T) {
		s := &simulation{t: t, store: store, rng: rand.New(rand.NewPCG(seed, 0))}
		defer func() {
			if t.Failed() {
				t.Logf("replay with -seed %d -seeds 1; the schedule was:\n%s", seed, strings.Join(s.trace, "\n"))
			}
		}()
		for i := range 3 {
			s.spawn(fmt.Sprint("writer", i), s.write)
		}
		s.spawn("pruner0", s.prune)
		s.spawn("pruner1", s.prune)
		s.spawn("reader", s.read)
		s.spawn("pinner", s.pin)
		s.schedule()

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
		trace, commits = s.trace, s.acknowledged.Load()
	})
	return trace, commits
}

func TestSimulation(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		var busy uint64
		for seed := *firstSeed; seed < *firstSeed+*seedCount && !t.Failed(); seed++ {
			if _, commits := simulate(t, newFS(), seed); commits > 0 {
				busy++
			}
		}
		require.GreaterOrEqual(t, busy, *seedCount/2, "too few schedules committed anything")
	})
}

func TestSimulationReplaysFromItsSeed(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		first, _ := simulate(t, newFS(), 7)
		second, _ := simulate(t, newFS(), 7)
		require.Equal(t, first, second)
	})
}

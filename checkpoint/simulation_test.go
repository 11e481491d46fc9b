package checkpoint_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// The simulation runs the real code in virtual time. Every storage call waits for a
// seeded scheduler, which lets one go at a time, and may fail it, lose its reply, kill
// its process or put its process to sleep. Two scenarios use it: rivals that race for
// one root, and the life of a job through restarts.

var (
	firstSeed = flag.Uint64("seed", 0, "first seed of the simulation")
	seedCount = flag.Uint64("seeds", 0, "how many seeds the simulation runs, if not its usual few")
	simTime   = flag.Duration("seeds-for", 0, "run further seeds of the simulation for this long")
)

// eachSeed runs usual seeds, or those that the flags ask for, and returns their number.
func eachSeed(t *testing.T, usual uint64, run func(seed uint64)) (count uint64) {
	start := time.Now()
	for ; !t.Failed() && (count < cmp.Or(*seedCount, testenv.Cases(usual)) || time.Since(start) < *simTime); count++ {
		run(*firstSeed + count)
	}
	t.Logf("ran %d seeds", count)
	return count
}

type scheduler struct {
	rng *rand.Rand
	// Of 10,000 calls, so many kill their process, fail, and put it to sleep.
	kills, failures, sleeps int
	longestSleep            time.Duration

	running atomic.Int64
	arrived chan struct{}

	mu      sync.Mutex
	waiting []*waitingCall
	calm    bool // no more faults
	trace   []string
}

type process struct {
	name string
	dead atomic.Bool
	// The scheduler's lock guards these.
	sleepsUntil, cutOffUntil time.Time
}

type waitingCall struct {
	process *process
	label   string
	due     time.Time
	broken  bool
	answer  chan error
}

// simulate runs scenario under a new scheduler, and returns the schedule.
func simulate(t *testing.T, seed uint64, scenario func(t *testing.T, s *scheduler)) (trace []string) {
	// A Loop catches signals, and the runtime must not start watching them in virtual time.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR2)
	signal.Stop(signals)
	synctest.Test(t, func(t *testing.T) {
		s := &scheduler{rng: rand.New(rand.NewPCG(seed, 0)), arrived: make(chan struct{}, 1)}
		defer func() {
			trace = s.trace
			if t.Failed() {
				t.Logf("the schedule was:\n%s\nreplay with -seed %d -seeds 1", strings.Join(s.trace, "\n"), seed)
			}
		}()
		scenario(t, s)
	})
	return trace
}

func (s *scheduler) newRand() *rand.Rand { return rand.New(rand.NewPCG(s.rng.Uint64(), 0)) }

func (s *scheduler) logf(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trace = append(s.trace, "# "+fmt.Sprintf(format, args...))
}

func (s *scheduler) wake() {
	select {
	case s.arrived <- struct{}{}:
	default:
	}
}

// connect returns store as p sees it.
func (s *scheduler) connect(p *process, store fs.FS) fs.FS {
	return fstest.Intercept(store, func(_ context.Context, call fstest.Call) error {
		if p.dead.Load() {
			return errInjected
		}
		return s.awaitTurn(p, call.Op+" "+withoutUUIDs(call.Name)+phaseNames[call.Phase])
	})
}

// awaitTurn returns when the scheduler lets p act, with the fault that it picked.
func (s *scheduler) awaitTurn(p *process, action string) error {
	w := &waitingCall{process: p, label: p.name + " " + action, answer: make(chan error)}
	s.mu.Lock()
	s.waiting = append(s.waiting, w)
	s.mu.Unlock()
	s.wake()
	return <-w.answer
}

var phaseNames = []string{fstest.Before: "", fstest.Midway: " midway", fstest.After: " done"}

// withoutUUIDs keeps random names from deciding the order of calls.
func withoutUUIDs(name string) string {
	if isWitness(name) {
		return path.Dir(name) + "/witness"
	}
	const firstDash, length = 8, 36
	for i := 0; i+length <= len(name); i++ {
		if name[i+firstDash] == '-' && uuid.Validate(name[i:i+length]) == nil {
			name = name[:i] + "*" + name[i+length:]
		}
	}
	return name
}

func (s *scheduler) spawn(body func()) {
	s.running.Add(1)
	go func() {
		defer s.wake()
		defer s.running.Add(-1)
		body()
	}()
}

// run answers calls until all that was spawned has returned.
func (s *scheduler) run() {
	for synctest.Wait(); s.running.Load() > 0; synctest.Wait() {
		next, pause := s.pickCall()
		if next != nil {
			next.answer <- s.pickFault(next)
			continue
		}
		select {
		case <-s.arrived:
		case <-time.After(pause):
		}
	}
}

// pickCall returns a call that is due, or else how long it is until one is.
func (s *scheduler) pickCall() (*waitingCall, time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, pause := time.Now(), time.Hour
	slices.SortFunc(s.waiting, func(a, b *waitingCall) int { return cmp.Or(strings.Compare(a.label, b.label), a.due.Compare(b.due)) })
	var due []int
	for i, w := range s.waiting {
		if w.due.IsZero() {
			w.due = now.Add(time.Duration(s.rng.IntN(8)/7) * time.Millisecond)
		}
		left := max(w.due.Sub(now), w.process.sleepsUntil.Sub(now))
		if left <= 0 {
			due = append(due, i)
		}
		pause = min(pause, left)
	}
	if len(due) == 0 {
		return nil, pause
	}
	i := due[s.rng.IntN(len(due))]
	next := s.waiting[i]
	s.waiting = slices.Delete(s.waiting, i, i+1)
	return next, 0
}

func (s *scheduler) pickFault(w *waitingCall) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	roll, sleeps := s.rng.IntN(10_000), s.sleeps
	if strings.Contains(w.label, "manifest.json") {
		sleeps *= 10
	}
	switch {
	case w.broken || w.process.dead.Load():
		err = errInjected
	case s.calm:
	case time.Now().Before(w.process.cutOffUntil):
		err = fs.Transient(errInjected)
	case roll < s.kills:
		w.process.dead.Store(true)
		err = errInjected
	case roll < s.kills+s.failures:
		err = errInjected
	case roll < s.kills+s.failures+sleeps:
		// Most sleeps are short, and some are very long.
		w.process.sleepsUntil = time.Now().Add(s.longestSleep >> s.rng.IntN(10))
	}
	if err == nil {
		s.trace = append(s.trace, w.label)
	} else {
		s.trace = append(s.trace, w.label+" FAILS")
	}
	return err
}

// cutOff starts an outage for p.
func (s *scheduler) cutOff(p *process, duration time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.cutOffUntil = time.Now().Add(duration)
}

// breakCalls fails the calls that are under way.
func (s *scheduler) breakCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range s.waiting {
		w.broken = true
	}
}

// stopFaults returns once the last fault is over.
func (s *scheduler) stopFaults() {
	s.mu.Lock()
	s.calm = true
	var pause time.Duration
	for _, w := range s.waiting {
		pause = max(pause, time.Until(w.process.sleepsUntil))
	}
	s.mu.Unlock()
	time.Sleep(pause)
}

// The scheduler does not see inside a process. So the few schedules can differ from run to
// run in which a save races with its own uploader, or a sweep meets several random names.
func TestSimulationReplaysFromItsSeed(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		scenario := func(t *testing.T, s *scheduler) { raceRivals(t, s, newFS()) }
		const seeds = 10
		replayed := 0
		for seed := range uint64(seeds) {
			if slices.Equal(simulate(t, seed, scenario), simulate(t, seed, scenario)) {
				replayed++
			}
		}
		t.Logf("%d of %d seeds replayed", replayed, seeds)
		require.GreaterOrEqual(t, replayed, seeds/2)
	})
}

package checkpoint_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"path"
	"runtime"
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
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/internal/wait"
)

// The simulation runs the real code in virtual time. Every call to the store or the cache
// waits for a seeded scheduler, which lets one go at a time, and may fail it, lose its reply,
// kill its process or put its process to sleep. Two scenarios use it: rivals that race for
// one root, and the life of a job through restarts.
//
// A seed replays exactly. The scheduler acts only when all goroutines are blocked, sorts what
// they did since it last acted, and numbers random names in the order in which it meets them.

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
	t   *testing.T
	rng *rand.Rand
	// Of 10,000 calls, so many kill their process, fail, and put it to sleep.
	kills, failures, sleeps int
	// cacheKills is added to kills for a call that writes to the cache, and fullDisks of those find no room.
	cacheKills, fullDisks int
	longestSleep          time.Duration

	// scratch is a temporary folder, whose name is left out of the trace.
	scratch string

	running atomic.Int64
	arrived chan struct{}

	mu sync.Mutex
	// newCalls and newLines have come since the scheduler last acted, in no particular order.
	newCalls, waiting []*waitingCall
	newLines, trace   []string
	calm              bool // no more faults
	aliases           aliases
}

type process struct {
	name string
	// ctx lets the scheduler order the goroutines within the process.
	ctx  context.Context
	dead atomic.Bool
	// The scheduler's lock guards these.
	sleepsUntil, cutOffUntil, unlinkedUntil time.Time
}

type waitingCall struct {
	process *process
	label   string
	// isLocal means that no outage affects the call.
	isLocal, writesToCache bool
	// stack is set for a goroutine that only yields, which meets no fault and is not traced.
	stack  []uintptr
	due    time.Time
	broken bool
	answer chan error
}

// simulate runs scenario under a new scheduler, and returns the schedule.
func simulate(t *testing.T, seed uint64, scenario func(t *testing.T, s *scheduler)) (trace []string) {
	synctest.Test(t, func(t *testing.T) {
		s := &scheduler{t: t, rng: rand.New(rand.NewPCG(seed, 0)), arrived: make(chan struct{}, 1), aliases: aliases{}}
		defer func() {
			s.settle()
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
	s.newLines = append(s.newLines, "# "+fmt.Sprintf(format, args...))
}

func (s *scheduler) wake() {
	select {
	case s.arrived <- struct{}{}:
	default:
	}
}

func (s *scheduler) newProcess(name string) *process {
	p := &process{name: name}
	p.ctx = wait.WithYield(s.t.Context(), func(key string) {
		stack := make([]uintptr, 32)
		_ = s.await(&waitingCall{process: p, label: "yields " + key, stack: stack[:runtime.Callers(0, stack)]})
	})
	return p
}

// callers does not depend on where the functions lie in the binary.
func (w *waitingCall) callers() (names []string) {
	for _, pc := range w.stack {
		names = append(names, runtime.FuncForPC(pc-1).Name())
	}
	return names
}

// connect returns store as p sees it.
func (s *scheduler) connect(p *process, store fs.FS) fs.FS {
	return fstest.Intercept(s.inAliasOrder(store), func(_ context.Context, call fstest.Call) error {
		return s.await(&waitingCall{process: p, label: call.Op + " " + call.Name + phaseNames[call.Phase]})
	})
}

// mount returns a folder of p's cache.
func (s *scheduler) mount(p *process, dir string) fs.DirFS {
	return fstest.Intercept(s.inAliasOrder(fs.Local(dir)), func(_ context.Context, call fstest.Call) error {
		writes := !slices.Contains([]string{"Open", "Stat", "List"}, call.Op)
		return s.await(&waitingCall{process: p, label: call.Op + " " + path.Join(strings.TrimPrefix(dir, s.scratch), call.Name) + phaseNames[call.Phase], isLocal: true, writesToCache: writes})
	}).(fs.DirFS)
}

// pause lets the scheduler decide when p goes on to an action that is no storage call.
func (s *scheduler) pause(p *process, action string) {
	_ = s.await(&waitingCall{process: p, label: action})
}

// await returns when the scheduler lets the call go on, with the fault that it picked.
func (s *scheduler) await(w *waitingCall) error {
	w.label, w.answer = w.process.name+" "+w.label, make(chan error)
	s.mu.Lock()
	s.newCalls = append(s.newCalls, w)
	s.mu.Unlock()
	s.wake()
	return <-w.answer
}

var phaseNames = []string{fstest.Before: "", fstest.Midway: " midway", fstest.After: " done"}

// aliases stand in for random names: UUIDs, and checksums of them.
type aliases map[string]string

// replace gives each random name in text its alias. One that has none yet gets the next
// if mayAdd is set, and otherwise becomes "*".
func (a aliases) replace(text string, mayAdd bool) string {
	const shortest = 32
	for start, end := 0, 0; start+shortest <= len(text); start = end + 1 {
		for end = start; end < len(text) && strings.IndexByte("0123456789abcdef-", text[end]) >= 0; {
			end++
		}
		if end-start < shortest {
			continue
		}
		start = max(start, end-len(uuid.Nil.String()))
		name := text[start:end]
		if a[name] == "" && mayAdd {
			a[name] = fmt.Sprintf("#%04d", len(a))
		}
		return text[:start] + cmp.Or(a[name], "*") + a.replace(text[end:], mayAdd)
	}
	return text
}

// inAliasOrder returns a store that lists random names as if their aliases were their names.
func (s *scheduler) inAliasOrder(store fs.FS) fs.FS {
	if dirs, ok := store.(fs.DirFS); ok {
		return sortedDirs{dirs, s}
	}
	return sortedBucket{store, s}
}

type sortedBucket struct {
	fs.FS
	*scheduler
}

type sortedDirs struct {
	fs.DirFS
	*scheduler
}

func (d sortedDirs) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	return sortedBucket{d.DirFS, d.scheduler}.List(ctx, dir)
}

func (b sortedBucket) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	entries, err := b.FS.List(ctx, dir)
	b.mu.Lock()
	defer b.mu.Unlock()
	slices.SortFunc(entries, func(x, y fs.Entry) int { return b.aliases.compare(x.Name, y.Name) })
	return entries, err
}

func (a aliases) compare(x, y string) int {
	return strings.Compare(a.replace(x, false), a.replace(y, false))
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
		s.settle()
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

// settle takes in what has come since the scheduler last acted, in an order that does not
// depend on which goroutine was first.
func (s *scheduler) settle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, line := range s.newLines {
		s.newLines[i] = s.aliases.replace(strings.ReplaceAll(line, s.scratch, ""), false)
	}
	slices.Sort(s.newLines)
	slices.SortFunc(s.newCalls, func(a, b *waitingCall) int {
		if order := s.aliases.compare(a.label, b.label); order != 0 {
			return order
		}
		return slices.Compare(a.callers(), b.callers())
	})
	for _, w := range s.newCalls {
		w.label = s.aliases.replace(w.label, true)
		w.due = time.Now().Add(time.Duration(s.rng.IntN(8)/7) * time.Millisecond)
	}
	s.trace, s.waiting = append(s.trace, s.newLines...), append(s.waiting, s.newCalls...)
	s.newLines, s.newCalls = nil, nil
}

// pickCall returns a call that is due, or else how long it is until one is.
func (s *scheduler) pickCall() (*waitingCall, time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, pause := time.Now(), time.Hour
	var due []int
	for i, w := range s.waiting {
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
	if w.stack != nil {
		return nil
	}
	roll, kills, sleeps := s.rng.IntN(10_000), s.kills, s.sleeps
	if w.writesToCache {
		kills += s.cacheKills
	}
	if strings.Contains(w.label, "manifest.json") {
		sleeps *= 10
	}
	switch {
	case w.broken || w.process.dead.Load():
		err = errInjected
	case s.calm:
	case !w.isLocal && time.Now().Before(w.process.cutOffUntil):
		err = fs.Transient(errInjected)
	case roll < kills:
		w.process.dead.Store(true)
		w.label += " KILLS"
		err = errInjected
	case roll < kills+s.failures:
		err = errInjected
	case w.writesToCache && roll >= 10_000-s.fullDisks:
		err = syscall.ENOSPC
	case roll < kills+s.failures+sleeps:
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

// breakCalls fails the calls to the store that are under way.
func (s *scheduler) breakCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range s.waiting {
		w.broken = !w.isLocal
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

func TestSimulationReplaysFromItsSeed(t *testing.T) {
	for name, scenario := range map[string]func(*testing.T, *scheduler){
		"rivals on a disk":   func(t *testing.T, s *scheduler) { raceRivals(t, s, memfs.NewDisk()) },
		"rivals in a bucket": func(t *testing.T, s *scheduler) { raceRivals(t, s, memfs.NewBucket()) },
		"jobs":               func(t *testing.T, s *scheduler) { liveThroughRestarts(t, s, tally{}, false) },
		"jobs with memory":   func(t *testing.T, s *scheduler) { liveThroughRestarts(t, s, tally{}, true) },
	} {
		t.Run(name, func(t *testing.T) {
			eachSeed(t, 8, func(seed uint64) {
				require.Equal(t, simulate(t, seed, scenario), simulate(t, seed, scenario), "seed %d", seed)
			})
		})
	}
}

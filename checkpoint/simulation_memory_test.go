package checkpoint_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/trainstatus"
)

// simMemory is the hosts of a run whose jobs save to memory. The oracle judges what they load
// in the storm. That they load enough is checked at the end, by loseAtMostOneStep.
type simMemory struct {
	copies int
	// hosts has one for each rank.
	hosts []int
	// steady means that every job uses the memory, and spells the root alike.
	steady bool
}

const (
	survivedKill     = "lost no confirmed step to a kill"
	survivedLostHost = "lost no confirmed step with a host"
	survivedDamage   = "lost no confirmed step to a flipped bit"
	skippedSave      = "skipped a save to memory"
)

func (m *simMemory) isSteady() bool { return m != nil && m.steady }

func (h *simRun) addMemory() {
	h.worldSize = []int{1, 2, 2, 3, 3, 4}[h.script.IntN(6)]
	h.memory = &simMemory{copies: []int{0, 1, 1, 2}[h.script.IntN(4)]}
	count := max(1, h.worldSize-h.script.IntN(3)/2*h.script.IntN(h.worldSize))
	for rank := range h.worldSize {
		h.memory.hosts = append(h.memory.hosts, rank%count)
	}
	h.logf("memory: %+v", *h.memory)
}

func (h *simRun) hostDir(host int) string {
	return filepath.Join(h.cacheRoot, fmt.Sprint("host", host))
}

func (j *simJob) placeOnHosts() {
	m := j.memory
	if m == nil || !m.steady && j.oneIn(12) {
		return
	}
	if j.oneIn(3) {
		j.script.Shuffle(len(m.hosts), func(a, b int) { m.hosts[a], m.hosts[b] = m.hosts[b], m.hosts[a] })
	}
	j.hosts = slices.Clone(m.hosts)
	j.network = newSimNetwork(j.worldSize, func(rank int) context.Context { return j.processes[rank].ctx }, j.crossLink)
}

// crossLink lets a store's outage leave the links alone, and the other way round.
func (j *simJob) crossLink(from, to int, label string) error {
	err := j.await(&waitingCall{process: j.processes[from], label: label, isLocal: true})
	j.mu.Lock()
	defer j.mu.Unlock()
	isCut := time.Now().Before(j.processes[from].unlinkedUntil) || time.Now().Before(j.processes[to].unlinkedUntil)
	if isCut && !j.calm || j.processes[to].dead.Load() {
		return errInjected
	}
	return err
}

func (j *simJob) addMemoryOptions(options *checkpoint.Options, rank int) {
	if j.hosts == nil {
		return
	}
	options.MemoryDir, options.MemoryCopies = j.hostDir(j.hosts[rank]), j.memory.copies
	listen := func(context.Context, string) (peer.Endpoint, error) { return j.network.ends[rank], nil }
	options.SetMemory(listen, func(disk fs.FS) fs.FS {
		return fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
			label := call.Op + " in memory " + call.Name + phaseNames[call.Phase]
			return j.await(&waitingCall{process: j.processes[rank], label: label, isLocal: true, writesToCache: call.Op == "Create"})
		})
	})
}

func (j *simJob) maySaveToMemory() {
	if j.hosts != nil && !j.oneIn(3) {
		j.saveToMemory(1+j.script.IntN(3), j.oneIn(2))
	}
}

// saveToMemory has every rank make count saves at its own pace.
func (j *simJob) saveToMemory(count int, async bool) (last int64) {
	if j == nil || j.hosts == nil {
		return 0
	}
	first := int64(1000*j.index) + j.saves + 1
	j.saves += int64(count)
	last = first + int64(count) - 1
	eachRank(j.worldSize, func(rank int) error {
		state := j.states[rank]
		for step := first; step <= last; step++ {
			state.value = 10*step + int64(rank)
			state.pause("save to memory")
			j.oracle.beginSave(j.index, step, j.worldSize, state.isPoisoned)
			if j.savers[rank] == j.skipper {
				j.skipper.SkipSaveToMemory()
				continue
			}
			request := checkpoint.SaveRequest{Status: trainstatus.Status{Step: step}, Parts: []checkpoint.Part{state.part()}, Async: async, Last: j.isStopping}
			hasBegun, err := j.savers[rank].SaveToMemory(j.processes[rank].ctx, request)
			j.logf("job %d rank %d saves step %d to memory: %v %v", j.index, rank, step, hasBegun, err)
			if !hasBegun && err == nil {
				j.oracle.count(skippedSave)
			}
		}
		return nil
	})
	return last
}

func (o *oracle) count(event string) {
	defer o.lock()()
	o.seen[event]++
}

func (h *simRun) strikeMemory(j *simJob) {
	if h.memory == nil {
		return
	}
	host := h.memory.hosts[h.script.IntN(h.worldSize)]
	switch roll := h.script.IntN(12); {
	case roll == 0:
		h.loseHost(host)
	case roll == 1:
		h.flipInMemory(host)
	case roll < 4 && j != nil:
		p, duration := j.processes[h.script.IntN(h.worldSize)], h.upTo(time.Minute)
		h.logf("%s loses its links for %v", p.name, duration)
		h.mu.Lock()
		defer h.mu.Unlock()
		p.unlinkedUntil = time.Now().Add(duration)
	}
}

func (h *simRun) loseHost(host int) {
	h.logf("host %d loses its memory", host)
	assert.NoError(h.t, os.RemoveAll(h.hostDir(host)))
}

// flipInMemory harms one file in every slot of a host, or in one.
func (h *simRun) flipInMemory(host int) {
	root, _ := atomicfs.Tree{FS: h.store}.Identify(h.t.Context())
	slots, err := filepath.Glob(filepath.Join(h.hostDir(host), "*", "*."+root.Identity, "*.slot.*"))
	assert.NoError(h.t, err)
	if len(slots) > 0 && h.oneIn(2) {
		slots = slots[h.script.IntN(len(slots)):][:1]
	}
	for _, slot := range slots {
		names, _ := filepath.Glob(filepath.Join(slot, "*"))
		if len(names) == 0 {
			continue
		}
		name := names[h.script.IntN(len(names))]
		h.logf("%s is damaged on host %d", filepath.Join(filepath.Base(slot), filepath.Base(name)), host)
		if data, _ := os.ReadFile(name); len(data) > 0 {
			assert.NoError(h.t, os.WriteFile(name, flip(data), 0o600))
		}
	}
}

// loseAtMostOneStep kills jobs at random moments, among peers that are slow but not faulty. A restart
// must get the last step that all ranks had confirmed, even without one host if there are copies.
func (h *simRun) loseAtMostOneStep() {
	for h.lingering.Load() > 0 {
		time.Sleep(time.Second)
	}
	h.memory.steady = true
	hasCopies := h.memory.copies > 0 && slices.Max(h.memory.hosts) > 0
	j := h.startJob()
	for range 2 {
		if !assert.NotNil(h.t, j, "a job cannot start, although faults have stopped") {
			return
		}
		confirmed := j.trainUntilKilled()
		event, host := survivedKill, h.memory.hosts[h.script.IntN(h.worldSize)]
		if hasCopies && h.oneIn(2) {
			event = survivedLostHost
			h.loseHost(host)
		} else if hasCopies && h.oneIn(2) {
			event = survivedDamage
			h.flipInMemory(host)
		}
		j = h.startJob()
		if j != nil {
			assert.GreaterOrEqual(h.t, j.loaded[0].Status.Step, confirmed, "a job should have %s", event)
			h.oracle.count(event)
		}
	}
	// A fenced job saves on, while its successor dies before it has saved.
	if h.oneIn(2) {
		h.startJob().kill()
		j.saveToMemory(1, false)
		time.Sleep(time.Second + time.Microsecond)
		h.startJob().kill()
	}
	j.kill()
}

// trainUntilKilled returns the last step that all ranks had saved and, with links, confirmed.
func (j *simJob) trainUntilKilled() (confirmed int64) {
	async := j.async && !j.savers[0].Memory().NeedsLockstep
	isBusy := func(saver *checkpoint.Saver) bool { return saver.Memory().IsBusy }
	confirmed = j.saveToMemory(1, async)
	for slices.ContainsFunc(j.savers, isBusy) {
		time.Sleep(10*time.Millisecond + time.Microsecond)
	}
	for range j.script.IntN(6) {
		j.slowDown()
		if j.oneIn(4) && !j.savers[0].Memory().NeedsLockstep {
			j.skipper = j.savers[j.script.IntN(j.worldSize)]
		}
		step := j.saveToMemory(1, async)
		j.skipper = nil
		time.Sleep(time.Microsecond + j.upTo(2*time.Second))
		if !slices.ContainsFunc(j.savers, func(saver *checkpoint.Saver) bool { return isBusy(saver) || saver.Memory().Step != step }) {
			confirmed = step
		}
	}
	j.slowDown()
	saved := make(chan struct{})
	j.spawn(func() {
		defer close(saved)
		j.saveToMemory(1, async)
	})
	time.Sleep(time.Microsecond + j.upTo(100*time.Millisecond))
	for _, p := range j.processes {
		p.dead.Store(true)
	}
	<-saved
	j.kill()
	return confirmed
}

func (j *simJob) slowDown() {
	p, pause := j.processes[j.script.IntN(j.worldSize)], j.upTo(time.Second)
	j.mu.Lock()
	defer j.mu.Unlock()
	p.sleepsUntil = time.Now().Add(pause)
}

func TestSimulatedJobsWithMemory(t *testing.T) {
	seen := tally{}
	count := eachSeed(t, 30, func(seed uint64) {
		simulate(t, seed, func(t *testing.T, s *scheduler) { liveThroughRestarts(t, s, seen, true) })
	})
	t.Log(seen)
	if count >= 30 {
		for _, event := range []string{"resumed from memory", "resumed from peer", survivedKill, survivedLostHost, survivedDamage, skippedSave, savedWhileFenced, rolledBack} {
			require.Positive(t, seen[event], "no schedule in which a job %s", event)
		}
	}
}

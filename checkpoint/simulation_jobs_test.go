package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/upload"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/testing/mounts"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/trainstatus"
)

// A simRun is the life of one training run: jobs that follow each other on a root,
// each ending by Close, by a kill, or by lingering on beside its successor.
type simRun struct {
	*scheduler
	script *rand.Rand // only the goroutine that starts the jobs uses it
	oracle *oracle

	store     fs.FS
	onNFS     bool
	worldSize int
	options   checkpoint.Options
	async     bool
	caches    []string // folders in cacheRoot: one for each machine, or none
	cacheRoot string
	jobs      int
	// spelling is how the last job named the root. lingering counts the jobs that run on beside a successor.
	spelling  string
	lingering atomic.Int64
	// memory is nil in a run that does not save to memory.
	memory *simMemory
}

// A simJob is one launch. Its saves have the steps 1000*index + 1, + 2 and so on.
type simJob struct {
	*simRun
	index     int
	cache     string
	processes []*process
	savers    []*checkpoint.Saver
	states    []*rankState
	saves     int64
	// isStopping makes the saves last ones, whose deadline has passed.
	isStopping bool
	// hosts has one for each rank, or is nil if the job does not save to memory.
	hosts   []int
	network *simNetwork
	// skipper, if set, is a rank that skips its saves to memory.
	skipper *checkpoint.Saver
	loaded  []checkpoint.Info
}

// rankState holds ten times the step, plus the rank.
type rankState struct {
	counter
	t           *testing.T
	failCapture bool
	// isPoisoned makes its saves diverge, until it is loaded again.
	isPoisoned bool
	// pause lets the scheduler order the trainer's calls with the work in the background.
	pause func(before string)
}

func (s *rankState) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	s.pause("capture")
	if s.failCapture {
		return nil, errInjected
	}
	snapshot, err := s.counter.Capture(ctx, req)
	weight := textFile("weight", map[bool]string{false: "\x00", true: "\xff"}[s.isPoisoned])
	weight.Scan = func() health.Scanner { return finite.Arrays(finite.Array{Name: "w", DType: "F8_E4M3", Size: 1}) }
	snapshot.Files = append(snapshot.Files, weight)
	return snapshot, err
}

// Restore also reads a file of every rank, as a load of replicated state does.
func (s *rankState) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	for _, share := range src.Shares {
		text, err := share.Files[1].ReadAll(ctx)
		if err != nil {
			return nil, err
		}
		assert.Equal(s.t, frozenText, string(text))
	}
	staged, err := s.counter.Restore(ctx, src)
	if err != nil {
		return nil, err
	}
	return &checkpoint.Staged{Apply: func() { staged.Apply(); s.isPoisoned = false }}, nil
}

func (s *rankState) part() checkpoint.Part { return checkpoint.Part{Name: "counter", State: s} }

func (h *simRun) oneIn(n int) bool { return h.script.IntN(n) == 0 }

func (h *simRun) upTo(d time.Duration) time.Duration { return d >> h.script.IntN(12) }

func liveThroughRestarts(t *testing.T, s *scheduler, seen tally, hasMemory bool) {
	h := &simRun{scheduler: s, script: s.newRand(), store: memfs.NewBucket()}
	h.oracle = newOracle(t, s, seen)
	if h.oneIn(2) {
		h.store, h.onNFS = memfs.NewDisk(), h.oneIn(3)
	}
	h.worldSize, h.async = []int{1, 1, 1, 2, 2, 3, 4}[h.script.IntN(7)], h.oneIn(2)
	h.options = checkpoint.Options{
		Keep: checkpoint.Policy{Last: h.script.IntN(3)}, CacheSize: 1 + h.script.IntN(2), MaxChain: 2 + h.script.IntN(6),
		Compress: h.oneIn(8), Incremental: h.oneIn(2), Deltas: h.oneIn(2),
	}
	if h.options.Compress {
		// Pooled compressors hold channels, which must not cross into or out of virtual time.
		emptyPools()
		defer emptyPools()
	}
	for range []int{0, 1, 1, 2}[h.script.IntN(4)] {
		h.caches = append(h.caches, fmt.Sprint("machine", len(h.caches)))
	}
	h.cacheRoot = testenv.MemoryDir(t)
	s.scratch = h.cacheRoot
	if hasMemory {
		h.addMemory()
	}
	if h.oneIn(2) {
		s.cacheKills, s.fullDisks = 60/h.worldSize, 200/h.worldSize
		s.failures, s.sleeps, s.longestSleep = 20/h.worldSize, 10/h.worldSize, 30*time.Second
	}
	s.logf("%T, NFS %v, %d ranks, async %v, %d caches, %+v", h.store, h.onNFS, h.worldSize, h.async, len(h.caches), h.options)
	s.spawn(h.runJobs)
	s.run()
	if !t.Failed() {
		h.oracle.checkStore(h.store)
	}
}

func emptyPools() {
	runtime.GC()
	runtime.GC()
}

func (h *simRun) runJobs() {
	for range 1 + h.script.IntN(3) {
		if j := h.startJob(); j != nil {
			j.train()
			j.end()
		}
		h.strike(nil)
		h.operate()
	}
	// The last job lives through faults, and has to save once they stop.
	j := h.startJob()
	if j != nil {
		j.train()
	}
	h.stopFaults()
	h.logf("faults stop")
	if j == nil || h.oracle.isFenced(j.index) || slices.ContainsFunc(j.processes, func(p *process) bool { return p.dead.Load() }) {
		j.kill()
		j = h.startJob()
	}
	if assert.NotNil(h.t, j, "a job cannot start, although faults have stopped") {
		j.saveInCalm()
		j.kill()
	}
	h.startJob().kill()
	if h.memory != nil {
		h.loseAtMostOneStep()
	}
}

// startJob opens the root and resumes. It returns nil if that fails on any rank.
func (h *simRun) startJob() *simJob {
	h.jobs++
	j := &simJob{simRun: h, index: h.jobs, savers: make([]*checkpoint.Saver, h.worldSize)}
	if len(h.caches) > 0 && !h.oneIn(12) {
		j.cache = h.caches[h.script.IntN(len(h.caches))]
	}
	for rank := range h.worldSize {
		p := h.newProcess(fmt.Sprintf("job%d.%d", j.index, rank))
		j.processes = append(j.processes, p)
		j.states = append(j.states, &rankState{t: h.t, pause: func(before string) { h.pause(p, before) }})
	}
	j.placeOnHosts()
	if !h.memory.isSteady() && h.oneIn(3) {
		h.spelling = fmt.Sprint("store://name", h.script.IntN(3))
	}
	if j.cache != "" && h.spelling != "" && h.lingering.Load() > 0 {
		h.oracle.loseCache(j.cache) // a job that spells the root otherwise may still evict from its own folder
	}
	h.oracle.beginOpen(j.index, j.cache)
	err := errors.Join(eachRank(h.worldSize, j.open)...)
	if err == nil && h.oneIn(2) {
		for _, saver := range j.savers {
			saver.SetRecheckBytes(40)
		}
	}
	if err == nil && h.oneIn(3) {
		for _, saver := range j.savers[h.script.IntN(h.worldSize):] {
			saver.SetMaxInlineBytes(alwaysDetails)
		}
	}
	h.logf("job %d opens with cache %q: %v", j.index, j.cache, err)
	if err == nil {
		h.oracle.endOpen(j.index)
	}
	if err != nil || !j.load() {
		j.kill()
		return nil
	}
	return j
}

func (j *simJob) open(rank int) (err error) {
	store := j.connect(j.processes[rank], j.store)
	if j.onNFS {
		store = mounts.CachedMisses(store.(fs.DirFS), time.Now)
	}
	if j.spelling != "" {
		store = respell(store, j.spelling)
	}
	options := j.options
	if j.cache != "" {
		p := j.processes[rank]
		options.SetTiers(upload.Kind{
			Dir: filepath.Join(j.cacheRoot, j.cache), Size: options.CacheSize,
			Disk: func(dir string) fs.DirFS { return j.mount(p, dir) },
		})
	}
	j.addMemoryOptions(&options, rank)
	options.Ranks = checkpoint.Ranks{Rank: rank, WorldSize: j.worldSize, Launch: fmt.Sprint("job", j.index), Timeout: 8 * time.Second}
	j.savers[rank], err = checkpoint.Open(j.processes[rank].ctx, store, options)
	return err
}

// load reports whether all ranks know what to go on from.
func (j *simJob) load() bool {
	promised := j.oracle.promise()
	infos := make([]checkpoint.Info, j.worldSize)
	errs := eachRank(j.worldSize, func(rank int) (err error) {
		state := j.states[rank]
		state.pause("load")
		infos[rank], err = j.savers[rank].LoadCheckpoint(j.processes[rank].ctx, state.part())
		if err == nil {
			assert.Equal(j.t, 10*infos[rank].Status.Step+int64(rank), state.value, "the state is not that of its step")
		}
		return err
	})
	j.logf("job %d loads step %d, skipping %v: %v", j.index, infos[0].Status.Step, infos[0].Skipped, errs)
	j.loaded = infos
	return j.oracle.checkLoad(j.index, promised, infos, errs)
}

func (j *simJob) train() {
	if j.oneIn(6) {
		j.trainInLoop()
		return
	}
	for range j.script.IntN(6) {
		j.strike(j)
		if j.oneIn(8) {
			j.states[j.script.IntN(j.worldSize)].failCapture = true
		}
		if j.oneIn(7) {
			j.states[j.script.IntN(j.worldSize)].isPoisoned = true
		}
		j.isStopping = j.oneIn(5)
		j.maySaveToMemory()
		// Without a barrier between saves, a rank that fails fast runs ahead.
		j.save(1+j.script.IntN(4)/3*2, j.oneIn(6))
		j.isStopping = false
		j.maySaveToMemory()
		time.Sleep(j.upTo(4 * time.Second))
		if j.oneIn(10) {
			j.load()
		}
		if j.oneIn(10) {
			j.rollBack()
		}
	}
}

// save has every rank make count saves at its own pace, and returns the last step.
func (j *simJob) save(count int, flush bool) (last int64) {
	first := int64(1000*j.index) + j.saves + 1
	j.saves += int64(count)
	last = first + int64(count) - 1
	eachRank(j.worldSize, func(rank int) error {
		if j.isStopping {
			j.savers[rank].SetStopDeadline(time.Now())
		}
		defer j.savers[rank].SetStopDeadline(time.Time{})
		var pending *checkpoint.Pending
		for step := first; step <= last; step++ {
			pending = j.saveOnRank(rank, step)
		}
		if !flush {
			return nil
		}
		j.states[rank].pause("flush")
		if pending != nil {
			if _, err := pending.Wait(j.processes[rank].ctx); err == nil {
				j.oracle.acknowledgeStored(last)
			}
		}
		err := j.savers[rank].Flush(j.processes[rank].ctx)
		j.logf("job %d rank %d flushes: %v", j.index, rank, err)
		if err == nil {
			j.oracle.acknowledgeFlush(j.index)
		}
		return nil
	})
	return last
}

func (j *simJob) saveOnRank(rank int, step int64) *checkpoint.Pending {
	ctx, state, status := j.processes[rank].ctx, j.states[rank], trainstatus.Status{Step: step}
	state.value = 10*step + int64(rank)
	defer func() { state.failCapture = false }()
	state.pause("save")
	j.oracle.beginSave(j.index, step, j.worldSize, state.isPoisoned)
	finish := func(info checkpoint.Info, err error) {
		j.logf("job %d rank %d saves step %d as %d: %v", j.index, rank, step, info.Number, err)
		if !j.processes[rank].dead.Load() {
			j.oracle.endSave(j.index, step, info, err)
		}
	}
	pending, err := j.savers[rank].Save(ctx, checkpoint.SaveRequest{Status: status, Parts: []checkpoint.Part{state.part()}, Async: j.async, Last: j.isStopping})
	switch {
	case pending == nil:
		finish(checkpoint.Info{}, err)
		return nil
	case !j.async:
		finish(pending.WaitLocal(ctx))
		return nil
	}
	j.spawn(func() { finish(pending.WaitLocal(ctx)) })
	return pending
}

// trainInLoop trains through an outage of one rank, or of all, and perhaps a SIGTERM.
func (j *simJob) trainInLoop() {
	const steps = 6
	if j.hosts != nil {
		j.saves++ // for the save that makes a step from memory durable
	}
	first := int64(1000*j.index) + j.saves
	j.saves += steps
	options := checkpoint.LoopOptions{EverySteps: int64(j.script.IntN(3)), Async: j.async, MaxFailedSaves: j.script.IntN(5)}
	if j.oneIn(2) {
		options.Every = 2 * time.Second
	}
	if j.hosts != nil {
		options.MemoryEvery = int64(j.script.IntN(3))
	}
	outageAt, victim, outage := first+j.script.Int64N(steps), j.script.IntN(j.worldSize+1), j.upTo(20*time.Second)
	signalAt, signalled, stoppedAt := int64(-1), j.script.IntN(j.worldSize+1), make([]int64, j.worldSize)
	if j.oneIn(2) {
		signalAt, options.Grace = first+j.script.Int64N(steps), 8*time.Second>>j.script.IntN(5)
	}
	poisonAt := first + j.script.Int64N(3*steps)
	errs := eachRank(j.worldSize, func(rank int) error {
		loop, err := j.savers[rank].Resume(j.processes[rank].ctx, options, j.states[rank].part())
		if err != nil {
			return err
		}
		loop.Status.Step = first
		if j.hosts != nil {
			j.states[rank].value = 10*first + int64(rank)
			j.oracle.beginSave(j.index, first, j.worldSize, j.states[rank].isPoisoned)
		}
		for step := range loop.Steps(first + steps) {
			if step == outageAt && (victim == rank || victim == j.worldSize) {
				j.cutOff(j.processes[rank], outage)
			}
			if step == signalAt && (signalled == rank || signalled == j.worldSize) {
				loop.Signal()
			}
			time.Sleep(time.Second)
			j.states[rank].value = 10*(step+1) + int64(rank)
			j.states[rank].isPoisoned = j.states[rank].isPoisoned || step == poisonAt && rank == victim%j.worldSize
			j.oracle.beginSave(j.index, step+1, j.worldSize, j.states[rank].isPoisoned)
		}
		if errors.Is(loop.Err(), checkpoint.ErrStopped) {
			stoppedAt[rank] = loop.Status.Step
			j.oracle.acknowledgeStored(loop.Status.Step)
		}
		return loop.Err()
	})
	stoppedAt = slices.DeleteFunc(stoppedAt, func(step int64) bool { return step == 0 })
	assert.LessOrEqual(j.t, len(slices.Compact(stoppedAt)), 1, "ranks stopped at different steps")
	j.logf("job %d ends a loop with %+v: %v", j.index, options, errs)
	if slices.Contains(errs, nil) {
		j.oracle.acknowledgeStored(first + steps)
	}
	// Ranks whose loops ended at different points no longer make the same calls.
	if j.worldSize > 1 && errors.Join(errs...) != nil {
		j.oracle.retire(j.index)
	}
}

func (j *simJob) saveInCalm() {
	first := j.save(1, true)
	j.save(1, true)
	infos, err := checkpoint.Store{FS: j.store}.List(j.t.Context())
	if assert.NoError(j.t, err) && assert.NotEmpty(j.t, infos, "no save reaches the store after faults have stopped") {
		assert.GreaterOrEqual(j.t, infos[len(infos)-1].Status.Step, first, "no save reaches the store after faults have stopped")
	}
}

func (j *simJob) end() {
	switch j.script.IntN(4) {
	case 0:
		errs := eachRank(j.worldSize, func(rank int) error {
			j.states[rank].pause("close")
			return j.savers[rank].Close()
		})
		j.logf("job %d closes: %v", j.index, errs)
		if slices.Contains(errs, nil) {
			j.oracle.acknowledgeFlush(j.index)
		}
	case 1:
		j.kill()
	default:
		// It goes on saving beside its successors.
		pauses := []time.Duration{j.upTo(2 * time.Second), j.upTo(8 * time.Second), j.upTo(8 * time.Second)}
		j.lingering.Add(1)
		j.spawn(func() {
			defer j.lingering.Add(-1)
			for _, pause := range pauses {
				time.Sleep(pause)
				j.save(1, false)
				j.saveToMemory(1, false)
			}
			j.kill()
		})
	}
}

func (j *simJob) kill() {
	if j == nil {
		return
	}
	j.states[0].pause("kill")
	for _, p := range j.processes {
		p.dead.Store(true)
	}
	j.logf("job %d is killed", j.index)
	for _, saver := range j.savers {
		if saver != nil {
			saver.Abort()
			_ = saver.Close() // only ends its goroutines, since its store is gone
		}
	}
}

// strike may bring on one of the larger faults, while j, if any, is running.
func (h *simRun) strike(j *simJob) {
	time.Sleep(time.Microsecond + h.upTo(20*time.Millisecond)) // so that it falls between the storage calls of others
	h.strikeMemory(j)
	switch roll := h.script.IntN(40); {
	case roll < 10 && j != nil:
		victims, duration := j.processes, h.upTo(time.Minute)+time.Second
		if h.oneIn(2) {
			victims = victims[h.script.IntN(len(victims)):][:1]
		}
		for _, p := range victims {
			h.logf("%s is cut off for %v", p.name, duration)
			h.cutOff(p, duration)
		}
	case roll == 10 || roll < 5:
		h.wipeRoot()
	case roll == 11 && len(h.caches) > 0:
		h.loseCache()
	case roll == 12 || roll == 13:
		h.damageBase()
	case roll == 14 || roll == 15:
		p := h.newProcess(fmt.Sprint("pruner", h.script.Int32()))
		pruner := checkpoint.Store{FS: h.connect(p, h.store)}
		h.spawn(func() { _, _ = pruner.Prune(p.ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{}) })
	case roll == 16:
		p := h.newProcess(fmt.Sprint("verifier", h.script.Int32()))
		verifier := checkpoint.Store{FS: h.connect(p, h.store)}
		h.spawn(func() { _, _ = verifier.Verify(p.ctx, checkpoint.Newest) })
	case (roll == 17 || roll == 18) && h.oracle.hasWorkToLose():
		h.copyAnotherRunOver()
	}
}

// wipeRoot also breaks the calls under way. No store can recall a request that was
// sent before the root was emptied and lands in the next job's.
func (h *simRun) wipeRoot() {
	h.logf("the root is emptied")
	h.breakCalls()
	assert.NoError(h.t, h.store.Remove(h.t.Context(), "."))
	h.oracle.wipeRoot(h.jobs)
}

func (h *simRun) loseCache() {
	cache, rank := h.caches[h.script.IntN(len(h.caches))], h.script.IntN(h.worldSize)
	h.logf("rank %d loses cache %s", rank, cache)
	dirs, err := filepath.Glob(filepath.Join(h.cacheRoot, cache, "*", fmt.Sprintf("rank-%05d", rank)))
	assert.NoError(h.t, err)
	for _, dir := range dirs {
		assert.NoError(h.t, os.RemoveAll(dir))
	}
	h.oracle.loseCache(cache)
}

// damageBase harms a file of the newest checkpoint, or of one that it builds on.
func (h *simRun) damageBase() {
	infos, err := checkpoint.Store{FS: h.store}.List(h.t.Context())
	if err != nil || len(infos) == 0 {
		return
	}
	newest := infos[len(infos)-1]
	numbers := append(newest.Ancestors, newest.Number)
	listed := allFilesWithWitnesses(h.t, h.store, fmt.Sprintf("ckpt-%08d", numbers[h.script.IntN(len(numbers))]))
	names := slices.DeleteFunc(slices.Clone(listed), isWitness)
	if len(names) == 0 {
		return
	}
	name, remove := names[h.script.IntN(len(names))], h.oneIn(2)
	h.logf("%s is damaged; removed: %v", name, remove)
	h.oracle.damage()
	hasWitness := slices.ContainsFunc(listed, isWitness)
	rewrite(h.t, h.store, name, func(data []byte) []byte {
		// In an object store, only a witness shows that a manifest is missing.
		if len(data) == 0 || remove && (path.Base(name) != "manifest.json" || hasWitness) {
			return nil
		}
		return flip(data)
	})
}

func TestSimulatedJobs(t *testing.T) {
	seen := tally{}
	count := eachSeed(t, 200, func(seed uint64) {
		simulate(t, seed, func(t *testing.T, s *scheduler) { liveThroughRestarts(t, s, seen, false) })
	})
	t.Log(seen)
	if count >= 200 {
		for _, event := range []string{resumed, resumedFromCache, toldOfLoss, savedWhileFenced, rolledBack, undidRollback, lostItsNewest, fellBackFromPoison, storedPoison, refusedCopy} {
			require.Positive(t, seen[event], "no schedule in which a job %s", event)
		}
	}
}

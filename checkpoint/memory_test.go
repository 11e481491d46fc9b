package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	iofs "io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A cluster is hosts that are folders, with real links on loopback.
type cluster struct {
	t       *testing.T
	store   fs.FS
	dir     string
	options checkpoint.Options
	calls   atomic.Int64 // to the store
	log     logbook
	// listen, if set, replaces loopback.
	listen func(rank int) peer.Endpoint
}

const clusterValues = 1200 // which 1 to 6 ranks divide

// A clusterRank holds its shard of a tensor whose values are the step plus their index.
type clusterRank struct {
	*checkpoint.Saver
	scope  *tensor.Scope
	values []float32
	offset int
}

func (r *clusterRank) request(step int64) checkpoint.SaveRequest {
	for i := range r.values {
		r.values[i] = float32(step + int64(r.offset+i))
	}
	return checkpoint.SaveRequest{Status: trainstatus.Status{Step: step}, Parts: []checkpoint.Part{r.part()}}
}

func (r *clusterRank) part() checkpoint.Part { return checkpoint.Part{Name: "model", State: r.scope} }

type clusterJob struct {
	t     *testing.T
	ranks []*clusterRank
}

func newCluster(t *testing.T, copies int) *cluster {
	c := &cluster{t: t, dir: testenv.MemoryDir(t)}
	c.options = checkpoint.Options{MemoryCopies: copies, MemoryAddress: "127.0.0.1", Logger: c.log.logger()}
	c.store = withCountdown(memfs.NewBucket(), &c.calls, func() {})
	return c
}

// start runs a rank on each of the hosts.
func (c *cluster) start(hosts ...string) clusterJob {
	c.t.Helper()
	j, id := clusterJob{c.t, make([]*clusterRank, len(hosts))}, uuid.NewString()
	require.NoError(c.t, errors.Join(eachRank(len(hosts), func(rank int) (err error) {
		count := clusterValues / len(hosts)
		r := &clusterRank{scope: new(tensor.Scope), values: make([]float32, count), offset: rank * count}
		j.ranks[rank] = r
		options := rankOptions(c.options, id, rank, len(hosts))
		options.MemoryDir = filepath.Join(c.dir, hosts[rank])
		if c.listen != nil {
			options.SetMemory(func(context.Context, string) (peer.Endpoint, error) { return c.listen(rank), nil }, nil)
		}
		r.Saver, err = checkpoint.Open(c.t.Context(), c.store, options)
		return errors.Join(err, r.scope.AddShard("w", tensor.Of(r.values, int64(count)), tensor.Shard{Whole: []int64{clusterValues}, Offset: []int64{int64(r.offset)}}))
	})...))
	c.t.Cleanup(j.kill)
	return j
}

func (c *cluster) wipe(host string) { require.NoError(c.t, os.RemoveAll(filepath.Join(c.dir, host))) }

func (c *cluster) slots(host, rank string) []string {
	names, err := filepath.Glob(filepath.Join(c.dir, host, "*", "*", "*.slot."+rank+".*"))
	require.NoError(c.t, err)
	return names
}

// flip damages the tensor in each of the slots.
func (c *cluster) flip(slots []string) {
	require.NotEmpty(c.t, slots)
	for _, slot := range slots {
		names, _ := filepath.Glob(filepath.Join(slot, "[0-9a-f]*"))
		for _, name := range names {
			data, err := os.ReadFile(name)
			require.NoError(c.t, err)
			require.NoError(c.t, os.WriteFile(name, flip(data), 0o600))
		}
	}
}

func (j clusterJob) each(work func(r *clusterRank) error) {
	j.t.Helper()
	require.NoError(j.t, errors.Join(eachRank(len(j.ranks), func(rank int) error { return work(j.ranks[rank]) })...))
}

func (j clusterJob) kill() {
	j.each(func(r *clusterRank) error {
		r.Abort()
		_ = r.Close()
		return nil
	})
}

func (j clusterJob) close() { j.each(func(r *clusterRank) error { return r.Close() }) }

func (j clusterJob) store(step int64) {
	j.each(func(r *clusterRank) error {
		_, err := r.Save(j.t.Context(), r.request(step))
		return err
	})
}

// remember saves each step to memory, and waits for its copies.
func (j clusterJob) remember(steps ...int64) {
	j.t.Helper()
	for _, step := range steps {
		j.each(func(r *clusterRank) error {
			hasBegun, err := r.SaveToMemory(j.t.Context(), r.request(step))
			for r.Memory().IsBusy {
				time.Sleep(time.Millisecond)
			}
			if !hasBegun {
				return errors.Join(err, errors.New("it was skipped"))
			}
			return err
		})
	}
}

// resume checks every value, and returns what each rank was told.
func (j clusterJob) resume(step int64, sources ...string) (skipped string) {
	j.t.Helper()
	infos := make([]checkpoint.Info, len(j.ranks))
	j.each(func(r *clusterRank) (err error) {
		infos[slices.Index(j.ranks, r)], err = r.LoadCheckpoint(j.t.Context(), r.part())
		return err
	})
	for rank, r := range j.ranks {
		require.Equal(j.t, step, infos[rank].Status.Step)
		require.Equal(j.t, sources[rank%len(sources)], infos[rank].Source, "rank %d", rank)
		loaded := slices.Clone(r.values)
		r.request(step)
		require.Equal(j.t, r.values, loaded)
	}
	return fmt.Sprint(infos[0].Skipped)
}

func TestARestartGoesOnFromMemory(t *testing.T) {
	for name, job := range map[string]struct {
		copies int
		hosts  []string
		source string
	}{
		"alone":                {0, []string{"a"}, "memory"},
		"on one host":          {0, []string{"a", "a", "a"}, "memory"},
		"with copies":          {1, []string{"a", "b", "c"}, "memory"},
		"hosts without copies": {0, []string{"a", "b"}, "store"}, // Open has uploaded it
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, job.copies)
			j := c.start(job.hosts...)
			j.store(1)
			before := c.calls.Load()
			j.remember(2, 3, 4, 5)
			require.Equal(t, before, c.calls.Load(), "calls to the store")
			require.Len(t, c.slots("*", "0"), 2*(1+job.copies))
			j.kill()
			for range 2 { // the first restart dies before it saves
				j = c.start(job.hosts...)
				require.Equal(t, "[]", j.resume(5, job.source))
				j.kill()
			}
			j = c.start(job.hosts...)
			j.resume(5, job.source)
			for step := range int64(3) {
				j.remember(6 + step)
				require.LessOrEqual(t, len(c.slots("*", "0")), 2*(1+job.copies))
			}
			j.store(9)
			j.close()
			left, err := filepath.Glob(filepath.Join(c.dir, "*", "*", "*"))
			require.NoError(t, err)
			require.Empty(t, left, "a clean end frees all")
			require.Equal(t, "[]", c.start(job.hosts...).resume(9, "store"))
		})
	}
}

func TestAnyOneHostCanBeLost(t *testing.T) {
	for _, hosts := range [][]string{{"a", "b"}, {"a", "b", "c"}, {"a", "a", "a", "b", "c"}} {
		for _, lost := range slices.Compact(slices.Clone(hosts)) {
			c := newCluster(t, 1)
			j := c.start(hosts...)
			j.remember(1, 2, 3)
			j.kill()
			c.wipe(lost)
			var sources []string
			for _, host := range hosts {
				sources = append(sources, map[bool]string{true: "peer", false: "memory"}[host == lost])
			}
			c.start(hosts...).resume(3, sources...)
		}
	}
}

func TestRanksMoveAndChangeInNumber(t *testing.T) {
	c := newCluster(t, 1)
	j := c.start("a", "b", "c", "d")
	j.remember(1, 2)
	j.kill()
	j = c.start("b", "c", "d", "a")
	j.resume(2, "peer")
	j.remember(3)
	j.kill()
	j = c.start("e", "a", "b", "c", "f") // without d
	j.resume(3, "peer")
}

func TestAFlippedBitIsReadFromAnotherCopyOrTheStore(t *testing.T) {
	c := newCluster(t, 1)
	j := c.start("a", "b")
	j.store(1)
	j.remember(2, 3)
	j.kill()
	c.flip(c.slots("a", "0"))
	j = c.start("a", "b")
	j.resume(3, "peer", "memory")
	j.kill()
	c.flip(c.slots("b", "0"))
	require.Contains(t, c.start("a", "b").resume(1, "store"), "no host has a sound copy of rank 0's share of step 3")
}

func TestALoadSaysWhyItTookTheStore(t *testing.T) {
	for want, lost := range map[string][]string{"rank 0's share of step 2": {"a", "b"}, "hold none": {"a", "b", "c"}} {
		c := newCluster(t, 1)
		j := c.start("a", "b", "c")
		j.store(1)
		j.remember(2)
		j.kill()
		for _, host := range lost {
			c.wipe(host)
		}
		require.Contains(t, c.start("a", "b", "c").resume(1, "store"), want)
		require.Contains(t, c.log.take(), want)
	}
}

func TestAHalfOverwrittenStateIsNoFirstRun(t *testing.T) {
	c := newCluster(t, 0)
	j := c.start("a")
	j.remember(1)
	j.kill()
	r := c.start("a").ranks[0]
	r.scope.InPlace = true
	damaging := checkpoint.Part{Name: "model", State: afterRestore{r.scope, func() { c.flip(c.slots("a", "0")) }}}
	_, err := r.LoadCheckpoint(t.Context(), damaging)
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	require.Empty(t, c.slots("a", "0"), "or every restart would fail alike")
}

type afterRestore struct {
	checkpoint.Snapshotter
	then func()
}

func (a afterRestore) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	defer a.then()
	return a.Snapshotter.Restore(ctx, src)
}

func TestTheRootJudgesTheMemory(t *testing.T) {
	for name, test := range map[string]func(c *cluster, j clusterJob){
		"a newer checkpoint": func(c *cluster, j clusterJob) {
			j.store(4)
			j.kill()
			c.start("a").resume(4, "store")
		},
		"a rollback": func(c *cluster, _ clusterJob) {
			_, err := checkpoint.Store{FS: c.store}.Rollback(c.t.Context(), 2, checkpoint.RollbackOptions{})
			require.NoError(c.t, err)
			c.start("a").resume(2, "store")
		},
		"the job's own rollback": func(c *cluster, j clusterJob) {
			_, err := j.ranks[0].Rollback(c.t.Context(), 1, j.ranks[0].part())
			require.NoError(c.t, err)
			j.resume(1, "store")
			j.kill()
			j = c.start("a")
			j.resume(1, "store")
			j.remember(2)
			j.kill()
			c.start("a").resume(2, "memory")
		},
		"a removal": func(c *cluster, _ clusterJob) {
			_, err := checkpoint.Store{FS: c.store}.Remove(c.t.Context(), []int64{2}, checkpoint.RemoveOptions{})
			require.NoError(c.t, err)
			c.start("a").resume(1, "store")
		},
		"a root that is put back from a backup": func(c *cluster, j clusterJob) {
			j.kill()
			require.NoError(c.t, c.store.Remove(c.t.Context(), "ckpt-00000002"))
			c.start("a").resume(1, "store")
		},
		"a fence": func(c *cluster, fenced clusterJob) {
			c.start("a").kill()
			fenced.remember(4)
			c.start("a").resume(3, "memory")
		},
		"a fence by a job without memory": func(c *cluster, fenced clusterJob) {
			require.NoError(c.t, mustOpen(c.t, c.store, checkpoint.Options{}).Close())
			fenced.remember(4)
			c.start("a").resume(2, "store")
		},
		"a copy of the root": func(c *cluster, j clusterJob) {
			original := c.store
			c.store = respell(memfs.NewBucket(), "store://copy")
			require.NoError(c.t, fs.Copy(c.t.Context(), original, ".", c.store, "."))
			c.start("a").resume(2, "store")
			j.kill()
			c.store = original
			c.start("a").resume(3, "memory")
		},
		"an emptied root": func(c *cluster, j clusterJob) {
			j.kill()
			require.NoError(c.t, c.store.Remove(c.t.Context(), "."))
			r := c.start("a").ranks[0]
			_, err := r.LoadCheckpoint(c.t.Context(), r.part())
			require.ErrorIs(c.t, err, checkpoint.ErrNoCheckpoint)
			require.Empty(c.t, c.slots("a", "*"))
		},
		"a poisoned step": func(c *cluster, j clusterJob) {
			request := j.ranks[0].request(4)
			j.ranks[0].values[7] = float32(math.NaN())
			_, err := j.ranks[0].SaveToMemory(c.t.Context(), request)
			require.NoError(c.t, err)
			j.kill()
			require.Contains(c.t, c.start("a").resume(2, "store"), "diverged by step 4")
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, 0)
			j := c.start("a")
			j.store(1)
			j.store(2)
			j.remember(3)
			test(c, j)
		})
	}
}

func TestARemovalAlsoGivesUpWhatWasSavedWhileItsCheckpointWasBeingWritten(t *testing.T) {
	c := newCluster(t, 0)
	var g gate
	c.store, g = holdAt(c.store, func(call fstest.Call) bool { return call.Op == "Create" && call.Name == "ckpt-00000002/manifest.json" })
	j := c.start("a")
	j.store(1)
	request := j.ranks[0].request(2)
	request.Async = true
	_, err := j.ranks[0].Save(t.Context(), request)
	require.NoError(t, err)
	j.remember(3)
	close(g.opened)
	j.close()
	_, err = checkpoint.Store{FS: c.store}.Remove(t.Context(), []int64{2}, checkpoint.RemoveOptions{})
	require.NoError(t, err)
	c.start("a").resume(1, "store")
}

func TestRanksThatTakeDifferentSavesKeepTheirCommonOne(t *testing.T) {
	c := newCluster(t, 1)
	j := c.start("a", "b")
	j.remember(1)
	saveOnOneRank := func(rank int, step int64) {
		j.ranks[1-rank].SkipSaveToMemory()
		hasBegun, err := j.ranks[rank].SaveToMemory(t.Context(), j.ranks[rank].request(step))
		require.NoError(t, err)
		require.True(t, hasBegun)
	}
	for step := int64(2); step < 6; step += 2 {
		saveOnOneRank(0, step)
		saveOnOneRank(1, step+1)
		for step == 2 && (j.ranks[0].Memory().IsBusy || j.ranks[1].Memory().IsBusy) {
			time.Sleep(time.Millisecond)
		}
	}
	j.close()
	c.wipe("a")
	c.start("a", "b").resume(1, "peer", "memory")
}

func TestASaveThatWouldWaitIsSkippedAndCounted(t *testing.T) {
	c := newCluster(t, 0)
	var g gate
	c.options.SetMemory(nil, func(disk fs.FS) (held fs.FS) {
		held, g = holdAt(disk, func(call fstest.Call) bool { return call.Op == "Create" })
		return held
	})
	j := c.start("a")
	r := j.ranks[0]
	for step, want := range []bool{true, false, false} {
		request := r.request(int64(step + 1))
		request.Async = true
		hasBegun, err := r.SaveToMemory(t.Context(), request)
		require.NoError(t, err)
		require.Equal(t, want, hasBegun)
	}
	close(g.opened)
	require.NoError(t, r.Flush(t.Context()))
	require.Equal(t, checkpoint.MemoryStatus{Saved: 1, Skipped: 2, Step: 1}, r.Memory())
	j.close()
	c.start("a").resume(1, "memory") // Close leaves what the store lacks
}

func TestNothingListensWithoutCopies(t *testing.T) {
	c := newCluster(t, 0)
	c.options.SetMemory(func(context.Context, string) (peer.Endpoint, error) { return nil, errors.New("it listens") }, nil)
	c.start("a", "b").remember(1)
}

func TestSlotsArePrivate(t *testing.T) {
	c := newCluster(t, 1)
	c.start("a", "b").remember(1)
	require.NoError(t, filepath.Walk(filepath.Join(c.dir, "a"), func(name string, info iofs.FileInfo, err error) error {
		require.NoError(t, err)
		require.Zero(t, info.Mode().Perm()&0o077, name)
		return nil
	}))

	require.NoError(t, os.Symlink(t.TempDir(), filepath.Join(c.dir, fmt.Sprint("ckpt-", os.Geteuid()))))
	_, err := checkpoint.Open(t.Context(), c.store, checkpoint.Options{MemoryDir: c.dir})
	require.ErrorContains(t, err, "would not be private")
}

func TestWhatAKilledJobLeftIsFreed(t *testing.T) {
	c := newCluster(t, 0)
	startAnother := func() clusterJob {
		c.store = respell(memfs.NewBucket(), "store://"+uuid.NewString())
		j := c.start("a")
		j.remember(1)
		return j
	}
	age := func() {
		require.NoError(t, filepath.Walk(c.dir, func(name string, _ iofs.FileInfo, _ error) error {
			return os.Chtimes(name, time.Time{}, time.Now().Add(-61*time.Minute))
		}))
	}
	startAnother().kill()
	startAnother()
	require.Len(t, c.slots("a", "0"), 2, "a killed job's saves wait for its restart")
	age()
	startAnother().kill()
	require.Len(t, c.slots("a", "0"), 2, "only the old one that has died is freed")
	var offered int
	require.NoError(t, checkpoint.FreeMemory(filepath.Join(c.dir, "a"), func(left checkpoint.Leftover) bool {
		offered++
		return left.Bytes > 4*clusterValues
	}))
	require.Equal(t, 1, offered)
	require.Len(t, c.slots("a", "0"), 1)
}

func TestTooLittleRoomEndsALoopAtItsFirstStep(t *testing.T) {
	c := newCluster(t, 0)
	huge := checkpoint.Part{Name: "huge", State: fixedSnapshot{Files: []checkpoint.File{{Name: "f", SizeHint: 1 << 44}}}}
	loop, err := c.start("a").ranks[0].Resume(t.Context(), checkpoint.LoopOptions{MemoryEvery: 50, MaxFailedSaves: 3}, huge)
	require.NoError(t, err)
	for step := range loop.Steps(100) {
		require.Zero(t, step)
	}
	require.ErrorContains(t, loop.Err(), "too little room")
	require.ErrorContains(t, loop.Err(), "--shm-size")
}

// trainInMemory runs a Loop until it ends, or until body returns false.
func trainInMemory(c *cluster, total int64, body func(*checkpoint.Loop, *clusterRank) bool) *checkpoint.Loop {
	j := c.start("a")
	defer j.close()
	r := j.ranks[0]
	loop, err := r.Resume(c.t.Context(), checkpoint.LoopOptions{EverySteps: 10, Async: true}, r.part())
	require.NoError(c.t, err)
	for step := range loop.Steps(total) {
		r.request(step + 1)
		if !body(loop, r) {
			break
		}
	}
	return loop
}

func (c *cluster) storedSteps() (steps []int64) {
	infos, err := checkpoint.Store{FS: c.store}.List(c.t.Context())
	require.NoError(c.t, err)
	for _, info := range infos {
		steps = append(steps, info.Status.Step)
	}
	return steps
}

func TestALoopMakesARecoveredStepDurable(t *testing.T) {
	c := newCluster(t, 0)
	until := func(step int64) func(*checkpoint.Loop, *clusterRank) bool {
		return func(loop *checkpoint.Loop, _ *clusterRank) bool { return loop.Status.Step < step }
	}
	trainInMemory(c, 100, until(13))
	loop := trainInMemory(c, 100, until(16))
	require.Equal(t, "memory", loop.Resumed.Source)
	require.Equal(t, []int64{10, 13}, c.storedSteps())
	require.NoError(t, trainInMemory(c, 16, nil).Err())
	require.Equal(t, []int64{10, 13, 16}, c.storedSteps(), "also if no step is left")
	require.Empty(t, c.slots("a", "*"))
}

func TestALoopEndsSoonAfterAPoisonedSaveToMemory(t *testing.T) {
	c := newCluster(t, 0)
	loop := trainInMemory(c, 100, func(loop *checkpoint.Loop, r *clusterRank) bool {
		if loop.Status.Step >= 12 {
			r.values[0] = float32(math.NaN())
		}
		return true
	})
	require.ErrorIs(t, loop.Err(), checkpoint.ErrDiverged)
	require.Less(t, loop.Status.Step, int64(20))
	c.start("a").resume(10, "store")
}

func TestALastSaveGoesToMemoryFirst(t *testing.T) {
	c := newCluster(t, 0)
	var isDown atomic.Bool
	c.store = failWhen(c.store, errInjected, func(fstest.Call) bool { return isDown.Load() })
	r := c.start("a").ranks[0]
	loop, err := r.Resume(t.Context(), checkpoint.LoopOptions{MemoryEvery: 1 << 40}, r.part())
	require.NoError(t, err)
	for step := range loop.Steps(math.MaxInt32) {
		r.request(step + 1)
		if step == 3 {
			isDown.Store(true)
			loop.Signal()
		}
		time.Sleep(time.Millisecond)
	}
	require.ErrorIs(t, loop.Err(), errInjected)
	require.NoError(t, r.Close())
	isDown.Store(false)
	c.start("a").resume(loop.Status.Step, "memory")
}

func TestRanksMustAgreeOnMemory(t *testing.T) {
	store, dir := memfs.NewBucket(), testenv.MemoryDir(t)
	errs := eachRank(2, func(rank int) error {
		_, err := checkpoint.Open(t.Context(), store, rankOptions(checkpoint.Options{MemoryDir: strings.Repeat(dir, rank)}, "launch", rank, 2))
		return err
	})
	require.ErrorContains(t, errs[1], "either all ranks need saves to memory")
}

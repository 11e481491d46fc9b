package checkpoint_test

import (
	"errors"
	"flag"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

var measureScale = flag.Bool("scale", false, "measure jobs of up to 4,096 ranks in virtual time, which takes minutes")

// A tinyJob has one small file on each rank, so that all it spends is coordination.
type tinyJob struct {
	t      *testing.T
	bucket *distantBucket
	savers []*checkpoint.Saver
	values []int64
	keep   checkpoint.Policy
}

// A cost is what some work took of virtual time, and of requests for each rank.
type cost struct {
	time     time.Duration
	requests float64
}

func (c cost) String() string {
	return fmt.Sprintf("%4.1f s, %4.1f requests", c.time.Seconds(), c.requests)
}

func (j *tinyJob) startMeasuring() (stop func() cost) {
	start, before := time.Now(), j.bucket.requests()
	return func() cost {
		return cost{time.Since(start), float64(j.bucket.requests()-before) / float64(len(j.savers))}
	}
}

func (j *tinyJob) onAllRanks(work func(rank int) error) cost {
	stop := j.startMeasuring()
	require.NoError(j.t, errors.Join(eachRank(len(j.savers), work)...))
	return stop()
}

func newTinyJob(t *testing.T, bucket *distantBucket, ranks int) *tinyJob {
	return &tinyJob{t: t, bucket: bucket, savers: make([]*checkpoint.Saver, ranks), values: make([]int64, ranks), keep: checkpoint.Policy{Last: 3}}
}

func (j *tinyJob) part(rank int) checkpoint.Part {
	return checkpoint.Part{Name: "value", State: checkpoint.JSON(&j.values[rank])}
}

// open opens the root, and then has each rank go on at its own pace.
func (j *tinyJob) open(then func(rank int) error) cost {
	id := uuid.NewString()
	return j.onAllRanks(func(rank int) (err error) {
		j.savers[rank], err = checkpoint.Open(j.t.Context(), j.bucket, rankOptions(checkpoint.Options{Keep: j.keep}, id, rank, len(j.savers)))
		if err != nil || then == nil {
			return err
		}
		return then(rank)
	})
}

func (j *tinyJob) save() cost {
	return j.onAllRanks(func(rank int) error {
		_, err := j.savers[rank].SaveCheckpoint(j.t.Context(), trainstatus.Status{}, j.part(rank))
		return err
	})
}

// stop signals one rank after its eighth step of a second, and measures from then
// until the last rank has left its loop.
func (j *tinyJob) stop(loops []*checkpoint.Loop) cost {
	allReduce := newBarrier(len(loops))
	var stop func() cost
	j.onAllRanks(func(rank int) error {
		for step := range loops[rank].Steps(1000) {
			if step == 8 && rank == len(loops)-1 {
				stop = j.startMeasuring()
				loops[rank].Signal()
			}
			time.Sleep(time.Second)
			allReduce.wait()
		}
		if err := loops[rank].Err(); !errors.Is(err, checkpoint.ErrStopped) {
			return fmt.Errorf("rank %d did not stop: %w", rank, err)
		}
		return nil
	})
	return stop()
}

type costs struct{ load, save, stop cost }

func measureCosts(t *testing.T, ranks int, hasLimits bool) (c costs) {
	synctest.Test(t, func(t *testing.T) {
		bucket := newDistantBucket(hasLimits)
		// All ranks share this process's memory, which would not hold a large manifest for
		// each. A smaller one takes the same requests to load.
		first := newTinyJob(t, bucket, min(ranks, 16))
		first.open(nil)
		first.save()

		j, loops := newTinyJob(t, bucket, ranks), make([]*checkpoint.Loop, ranks)
		c.load = j.open(func(rank int) (err error) {
			loops[rank], err = j.savers[rank].Resume(t.Context(), checkpoint.LoopOptions{MaxFailedSaves: 1}, j.part(rank))
			return err
		})
		for range 4 { // the last one deletes the first
			c.save = j.save()
		}
		c.stop = j.stop(loops)
	})
	return c
}

func (c costs) requireNoMoreRequestsThan(t *testing.T, few costs) {
	t.Helper()
	const slack = 1.1
	require.Less(t, c.load.requests, slack*few.load.requests, "open and load")
	require.Less(t, c.save.requests, slack*few.save.requests, "save")
	require.Less(t, c.stop.requests, slack*few.stop.requests, "stop")
}

func TestRequestsForEachRankDoNotGrowWithRanks(t *testing.T) {
	few, many := measureCosts(t, 64, false), measureCosts(t, 512, false)
	t.Logf("64 ranks: %v; 512 ranks: %v", few, many)
	many.requireNoMoreRequestsThan(t, few)
	require.Less(t, many.save.time, 2*few.save.time)
}

// TestScale is a test because a benchmark cannot run in virtual time.
//
// A save ends when rank 0 has pruned, and the load is of a checkpoint that 16 ranks saved.
// Requests include polling, and under S3's limits each deleted key counts as a write. Over
// links, a message takes 0.5 ms each way, and 5 µs of rank 0's time.
func TestScale(t *testing.T) {
	if !*measureScale {
		t.Skip("needs -scale")
	}
	few := measureCosts(t, 64, false)
	for _, job := range []struct {
		ranks            int
		hasLimits        bool
		save, load, stop time.Duration // goals, in seconds
	}{
		{64, false, 3, 4, 10},
		{256, false, 3, 4, 10},
		{1024, false, 3, 4, 10},
		{4096, false, 5, 6, 15},
		{4096, true, 12, 15, 25},
	} {
		t.Run(fmt.Sprintf("ranks=%d,limits=%v", job.ranks, job.hasLimits), func(t *testing.T) {
			c := measureCosts(t, job.ranks, job.hasLimits)
			t.Logf("save: %v; open and load: %v; SIGTERM to exit: %v", c.save, c.load, c.stop)
			c.requireNoMoreRequestsThan(t, few)
			require.Less(t, c.save.time, job.save*time.Second, "save")
			require.Less(t, c.load.time, job.load*time.Second, "open and load")
			require.Less(t, c.stop.time, job.stop*time.Second, "stop")
		})
	}
}

// A barrier stands for a trainer's all-reduce.
type barrier struct {
	size int

	mu      sync.Mutex
	waiting int
	full    chan struct{}
}

func newBarrier(size int) *barrier { return &barrier{size: size, full: make(chan struct{})} }

func (b *barrier) wait() {
	b.mu.Lock()
	full := b.full
	b.waiting++
	if b.waiting == b.size {
		close(full)
		b.waiting, b.full = 0, make(chan struct{})
	}
	b.mu.Unlock()
	<-full
}

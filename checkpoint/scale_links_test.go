package checkpoint_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
)

// A message takes linkTime each way, and rank 0 spends hubTime on each, one after another.
const linkTime, hubTime = 500 * time.Microsecond, 5 * time.Microsecond

// link gives the job the links that MemoryCopies would. isCut may take a rank's away.
func (j *tinyJob) link(isCut func(rank int) bool) {
	var mu sync.Mutex
	var freeAt time.Time
	network := newSimNetwork(len(j.savers), func(int) context.Context { return j.t.Context() }, func(from, _ int, _ string) error {
		if isCut(from) {
			return errInjected
		}
		mu.Lock()
		queued := max(0, time.Until(freeAt)) + hubTime
		freeAt = time.Now().Add(queued)
		mu.Unlock()
		time.Sleep(queued + linkTime)
		return nil
	})
	hub := new(collective.Hub)
	network.ends[0].Admit(nil, hub.Serve)
	for rank, saver := range j.savers {
		saver.UseLinks(network.ends[rank], hub)
	}
}

// measureLinkedSave includes the files and the commit. Keep rules would add a request of rank 0's for each file that they keep.
func measureLinkedSave(t *testing.T, ranks int) (c cost) {
	synctest.Test(t, func(t *testing.T) {
		j := newTinyJob(t, newDistantBucket(false), ranks)
		j.keep = checkpoint.Policy{}
		j.open(nil)
		j.link(func(int) bool { return false })
		j.save() // it sweeps the messages of Open
		c = j.save()
		t.Logf("%d ranks: %v", ranks, c)
	})
	return c
}

func TestLinkedRanksDoNotPoll(t *testing.T) {
	c := measureLinkedSave(t, 256)
	require.Less(t, c.requests, 1.5, "each rank writes its file, and little else goes to the store")
	require.Less(t, c.time, 2*time.Second)
}

func TestScaleWithLinks(t *testing.T) {
	if !*measureScale {
		t.Skip("needs -scale")
	}
	for _, ranks := range []int{1024, 4096, 16384} {
		require.Less(t, measureLinkedSave(t, ranks).time, 2*time.Second)
	}
}

func TestRanksWithCutLinksMeetInTheStore(t *testing.T) {
	// The links are cut at each of their calls in turn.
	for calls := int64(0); calls <= 13; calls++ {
		synctest.Test(t, func(t *testing.T) {
			j := newTinyJob(t, newDistantBucket(false), 3)
			j.open(nil)
			var made atomic.Int64
			j.link(func(rank int) bool { return rank == 2 && made.Add(1) > calls })
			for range 3 {
				require.Less(t, j.save().time, 10*time.Second)
			}
			require.Greater(t, made.Load(), calls)
		})
	}
}

func TestATrainerWaitsForNoRoundOfASaveToMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, 1)
		network := newSimNetwork(3, func(int) context.Context { return t.Context() }, func(int, int, string) error {
			time.Sleep(300 * time.Millisecond)
			return nil
		})
		c.listen = func(rank int) peer.Endpoint { return network.ends[rank] }
		j := c.start("a", "b", "c")
		for step := range int64(20) {
			require.Zero(t, timeTaken(func() {
				j.each(func(r *clusterRank) error {
					_, err := r.SaveToMemory(t.Context(), r.request(step))
					return err
				})
			}), "step %d", step)
			time.Sleep(time.Second)
		}
		for _, r := range j.ranks {
			require.Positive(t, r.Memory().Skipped)
			require.Greater(t, r.Memory().Saved, int64(2))
		}
	})
}

package checkpoint_test

import (
	"context"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/storehint"
)

// A pollCounter counts the polls of each file in each second.
type pollCounter struct {
	fs.FS
	rate int

	mu    sync.Mutex
	polls map[fileAndSecond]int
}

type fileAndSecond struct {
	name   string
	second int64
}

func (c *pollCounter) ReadRate() int { return c.rate }

func (c *pollCounter) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	if storehint.IsPoll(ctx) {
		c.mu.Lock()
		c.polls[fileAndSecond{name, time.Now().Unix()}]++
		c.mu.Unlock()
	}
	return c.FS.Open(ctx, name, offset, length)
}

func TestRanksPollWithinTheStoresRate(t *testing.T) {
	const ranks, rate = 64, 20
	synctest.Test(t, func(t *testing.T) {
		bucket := &pollCounter{FS: memfs.NewBucket(), rate: rate, polls: map[fileAndSecond]int{}}
		for _, err := range eachRank(ranks, func(rank int) error {
			if rank == 0 {
				time.Sleep(10 * time.Second) // while the others poll for its decision
			}
			saver, err := checkpoint.Open(t.Context(), fs.Retry(bucket, fs.RetryOptions{}), rankOptions(checkpoint.Options{}, "launch", rank, ranks))
			if err != nil {
				return err
			}
			defer saver.Close()
			loop, err := saver.Resume(t.Context(), checkpoint.LoopOptions{Grace: 4 * time.Second}, checkpoint.Part{Name: "value", State: checkpoint.JSON(new(int))})
			if err != nil {
				return err
			}
			for range loop.Steps(10) { // in which all poll for a flag
				time.Sleep(time.Second)
			}
			return loop.Err()
		}) {
			require.NoError(t, err)
		}

		forDecisions, forFlags := 0, 0
		for at, polls := range bucket.polls {
			if strings.Contains(at.name, "decision") {
				forDecisions = max(forDecisions, polls)
			} else {
				forFlags = max(forFlags, polls)
			}
		}
		for _, busiest := range []int{forDecisions, forFlags} {
			require.Greater(t, busiest, rate/4)
			// Ranks that begin to wait together ask in a burst, which their paces spread only so far.
			require.LessOrEqual(t, busiest, rate*3/2)
		}
	})
}

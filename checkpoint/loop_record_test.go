package checkpoint_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/journal"
)

func TestTheRecordsOfALoopsStartsOutlivePrunes(t *testing.T) {
	cacheDir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		store := memfs.NewBucket()
		options := checkpoint.Options{Keep: checkpoint.Policy{Last: 1}, Incremental: true, CacheDir: cacheDir}
		for _, leaveAt := range []int64{27, -1} {
			j := startRanks(t, options, store, store)
			errs := trainTogether(t, j, checkpoint.LoopOptions{EverySteps: 10}, 40, time.Second, func(_ *checkpoint.Loop, _ int, step int64) bool {
				return step != leaveAt
			})
			require.NoError(t, errors.Join(errs...))
			require.NoError(t, errors.Join(eachRank(len(j), func(rank int) error { return j[rank].Close() })...))
			time.Sleep(time.Minute)
		}
		starts, err := journal.Read(t.Context(), store)
		require.NoError(t, err)
		report := journal.Summarize(starts)
		require.Equal(t, []int64{2, 40, 7}, []int64{report.Starts, report.StepsKept, report.StepsRedone})
		require.Equal(t, []journal.Ending{journal.Left, journal.Finished}, []journal.Ending{starts[0].Ending, starts[1].Ending})
		require.InEpsilon(t, 40, report.Useful.Seconds(), 0.05)

		runs, err := checkpoint.Store{FS: store}.Status(t.Context())
		require.NoError(t, err)
		require.Equal(t, report.Goodput(), runs[0].Goodput)
	})
}

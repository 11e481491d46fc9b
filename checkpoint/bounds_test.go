package checkpoint_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestEndOfGraceAbortsABackgroundSave(t *testing.T) {
	stalled, gate := holdAt(memfs.NewDisk(), writesData)
	tr := mustOpen(t, stalled, checkpoint.Options{})
	loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 1, Async: true, Grace: 20 * time.Millisecond})
	for step := range loop.Steps(2) {
		if step == 1 {
			<-gate.reached
			require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
		}
	}
	require.ErrorContains(t, loop.Err(), "grace period")
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	require.ErrorIs(t, tr.Flush(ctx), context.Canceled, "the stalled save must end without the store's help")
}

func TestRanksDoNotMeetAtEveryFastStep(t *testing.T) {
	var meetings atomic.Int64
	counted := fstest.Intercept(memfs.NewBucket(), func(_ context.Context, call fstest.Call) error {
		if call.Op == "Create" && call.Phase == fstest.After && strings.Contains(call.Name, "/decision/") {
			meetings.Add(1)
		}
		return nil
	})
	j := launch(t, counted, "id", 2, checkpoint.Options{})
	require.NoError(t, errors.Join(eachRank(2, func(rank int) error {
		loop, err := j[rank].Resume(t.Context(), checkpoint.LoopOptions{Grace: time.Hour}, j[rank].part())
		if err != nil {
			return err
		}
		for range loop.Steps(300) {
			j[rank].value++
		}
		return loop.Err()
	})...))
	require.Less(t, meetings.Load(), int64(20))
}

func TestUnseenFailuresAreCapped(t *testing.T) {
	tr := mustOpen(t, failWhen(memfs.NewBucket(), errInjected, writesData), checkpoint.Options{CacheDir: t.TempDir()})
	for step := range int64(40) {
		tr.mustSave(t, step)
	}
	err := tr.Close()
	require.ErrorContains(t, err, "save checkpoint 1:")
	require.ErrorContains(t, err, "save checkpoint 40:")
	require.Less(t, strings.Count(err.Error(), "save checkpoint"), 20)
}

package checkpoint_test

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
)

func (tr *trainer) mustResume(t *testing.T, options checkpoint.LoopOptions) *checkpoint.Loop {
	loop, err := tr.Resume(t.Context(), options, tr.part())
	require.NoError(t, err)
	return loop
}

func TestLoopNeitherRepeatsNorSkipsABatch(t *testing.T) {
	want := []string{"0.0", "0.1", "0.2", "end 0", "1.0", "1.1", "1.2", "end 1"}
	for dieAt := range len(want) + 1 {
		disk := memfs.NewDisk()
		run := func(limit int) (seen []string) {
			saver := mustOpen(t, disk, checkpoint.Options{})
			loop, err := saver.Resume(t.Context(), checkpoint.LoopOptions{EverySteps: 1}, checkpoint.Part{Name: "seen", State: checkpoint.JSON(&seen)})
			require.NoError(t, err)
			for epoch := range loop.Epochs(2) {
				for batch := range loop.Batches(3) {
					if seen = append(seen, fmt.Sprint(epoch, ".", batch)); len(seen) > limit {
						return nil
					}
				}
				if seen = append(seen, fmt.Sprint("end ", epoch)); len(seen) > limit {
					return nil
				}
			}
			require.NoError(t, loop.Err())
			require.EqualValues(t, 6, loop.Status.Step)
			return seen
		}
		run(dieAt)
		require.Equal(t, want, run(len(want)), "killed at %d", dieAt)
	}
}

func TestLoopSavesOnScheduleAndAtTheEnd(t *testing.T) {
	disk := memfs.NewDisk()
	for range 2 { // a finished job saves nothing more
		tr := mustOpen(t, disk, checkpoint.Options{})
		loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 3, Async: true})
		for step := range loop.Steps(7) {
			tr.value = step + 1
		}
		require.NoError(t, loop.Err())
		require.Equal(t, []int64{3, 6, 7}, loadableSteps(t, disk))
	}
}

func TestAScoreCountsOnlyForItsOwnCheckpoint(t *testing.T) {
	disk := memfs.NewDisk()
	for _, totals := range [][]int64{{3}, {5, 8, 12}} { // a restart, a second range and a periodic save each follow a score
		tr := mustOpen(t, disk, checkpoint.Options{Keep: checkpoint.Policy{Best: 3, BestBy: "loss"}})
		loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 2, Async: true})
		for _, total := range totals {
			for step := range loop.Steps(total) {
				tr.value = step + 1
				if tr.value == 3 || tr.value == 5 || tr.value == 10 {
					loop.Status.Metrics["loss"] = float64(tr.value)
				}
			}
		}
		require.NoError(t, errors.Join(loop.Err(), tr.Close()))
	}
	require.Equal(t, []int64{3, 5, 10, 12}, loadableSteps(t, disk))
}

func TestShortEpochsStillTriggerATimedSave(t *testing.T) {
	disk := memfs.NewDisk()
	loop := mustOpen(t, disk, checkpoint.Options{}).mustResume(t, checkpoint.LoopOptions{Every: 20 * time.Millisecond})
	for epoch := range loop.Epochs(10_000) {
		time.Sleep(time.Millisecond)
		if len(loadableSteps(t, disk)) == 2 {
			t.Log("saved twice by epoch", epoch)
			return
		}
	}
	t.Fatal("no timed save")
}

func TestSIGTERMStopsAllRanksAtOneStep(t *testing.T) {
	disk := memfs.NewDisk()
	j := launch(t, disk, "id", 2, checkpoint.Options{})
	allReduce := make(chan struct{})
	for _, err := range eachRank(2, func(rank int) (err error) {
		loop := j[rank].mustResume(t, checkpoint.LoopOptions{})
		for step := range loop.Steps(1 << 40) {
			j[rank].value = step + 1
			if rank == 1 {
				<-allReduce
			} else if allReduce <- struct{}{}; step == 30 {
				err = syscall.Kill(os.Getpid(), syscall.SIGTERM)
			}
			time.Sleep(time.Millisecond)
		}
		return errors.Join(err, loop.Err())
	}) {
		require.ErrorIs(t, err, checkpoint.ErrStopped)
	}
	require.Equal(t, j[0].value, j[1].value)
	require.Equal(t, []int64{j[0].value}, loadableSteps(t, disk))
}

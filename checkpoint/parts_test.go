package checkpoint_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// A scripted state returns what it is told to.
type scripted struct {
	snapshot *checkpoint.Snapshot
	staged   *checkpoint.Staged
	err      error
}

func (s scripted) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return s.snapshot, s.err
}

func (s scripted) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return s.staged, s.err
}

func (s scripted) part() checkpoint.Part { return checkpoint.Part{Name: "counter", State: s} }

func TestSaveAfterAFailedCaptureIsFull(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, checkpoint.Options{Deltas: true})
	tr.mustSave(t, 1)
	tr.value = 20 // the failed save takes this change with it
	_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, tr.part(), checkpoint.Part{Name: "broken", State: scripted{err: errInjected}})
	require.ErrorIs(t, err, errInjected)
	tr.mustSave(t, 300)
	require.Equal(t, []int64{1, 300}, loadableSteps(t, disk))
}

func TestDeltaWithoutABaseIsRefused(t *testing.T) {
	state := scripted{snapshot: &checkpoint.Snapshot{Kind: "scripted", Delta: true}}
	_, err := mustOpen(t, memfs.NewDisk(), checkpoint.Options{}).SaveCheckpoint(t.Context(), trainstatus.Status{}, state.part())
	require.ErrorContains(t, err, "a full snapshot was asked for")
}

func TestSharedStateMustMatchOnAllRanks(t *testing.T) {
	disk := memfs.NewDisk()
	j := launch(t, disk, "job", 2, checkpoint.Options{})
	for _, err := range eachRank(2, func(rank int) error {
		state := scripted{snapshot: &checkpoint.Snapshot{Kind: "scripted", Shared: fmt.Sprint(rank)}}
		_, err := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, state.part())
		return err
	}) {
		require.ErrorContains(t, err, "all ranks must share")
	}
	require.Empty(t, loadableSteps(t, disk))
}

func TestLoadInPlaceFailsOnAllRanksOrNone(t *testing.T) {
	j := launch(t, memfs.NewDisk(), "job", 2, checkpoint.Options{})
	j.mustSave(t, 1)
	outcomes := []error{nil, errInjected}
	for _, err := range eachRank(2, func(rank int) error {
		state := scripted{staged: &checkpoint.Staged{Overwrite: func(context.Context) error { return outcomes[rank] }}}
		_, err := j[rank].LoadCheckpoint(t.Context(), state.part())
		return err
	}) {
		require.ErrorContains(t, err, errInjected.Error())
	}
}

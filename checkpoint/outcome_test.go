package checkpoint_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

// publishes matches the call that commits or seals a number.
func publishes(number int, phase fstest.Phase) func(fstest.Call) bool {
	dir := fmt.Sprintf("ckpt-%08d", number)
	return func(call fstest.Call) bool {
		return call == fstest.Call{Op: "Rename", Name: dir, Phase: phase} ||
			call == fstest.Call{Op: "Create", Name: dir + "/manifest.json", Phase: phase}
	}
}

// loseReplyThen fails the publication of checkpoint 1 after it has taken effect, and
// from then on the calls that match.
func loseReplyThen(fsys fs.FS, match func(fstest.Call) bool) fs.FS {
	var lost atomic.Bool
	return failWhen(fsys, errInjected, func(call fstest.Call) bool {
		if publishes(1, fstest.After)(call) {
			lost.Store(true)
			return true
		}
		return lost.Load() && match(call)
	})
}

func TestUnknownOutcomeDeletesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		blind := loseReplyThen(fsys, func(call fstest.Call) bool {
			return call.Op == "Open" && call.Phase == fstest.Before && strings.HasSuffix(call.Name, "manifest.json")
		})
		_, err := mustOpen(t, blind, checkpoint.Options{}).save(t.Context(), 1)
		require.ErrorIs(t, err, checkpoint.ErrUnknownOutcome)
		require.EqualValues(t, 1, loadStep(t, fsys))
	})
}

func TestRenameThatCannotBeSyncedIsNotAcknowledged(t *testing.T) {
	unsynced := loseReplyThen(memfs.NewDisk(), func(call fstest.Call) bool { return call.Op == "Mkdir" })
	_, err := mustOpen(t, unsynced, checkpoint.Options{}).save(t.Context(), 1)
	require.ErrorIs(t, err, checkpoint.ErrUnknownOutcome)
}

func TestBaseOfASaveThatMayYetLandIsKept(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys, options := newFS(), keepLast(1)
		options.Deltas = true
		tr := mustOpen(t, failWhen(fsys, syscall.ENOSPC, publishes(2, fstest.Before)), options)
		tr.mustSave(t, 1)
		_, err := tr.save(t.Context(), 2)
		require.ErrorIs(t, err, checkpoint.ErrUnknownOutcome)
		tr.mustSave(t, 3) // whose prune has no room to seal 2
		require.Equal(t, []int64{1, 3}, loadableSteps(t, fsys))

		mustPrune(t, fsys, options.Keep)
		require.Equal(t, []int64{3}, loadableSteps(t, fsys))
	})
}

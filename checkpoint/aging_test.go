package checkpoint_test

import (
	"context"
	"path"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
)

// callsOf returns how often work made each call.
func callsOf(fsys fs.FS, work func(fs.FS)) (calls map[fstest.Call]int, total int) {
	var counting sync.Mutex
	calls = map[fstest.Call]int{}
	work(fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
		counting.Lock()
		defer counting.Unlock()
		if call.Phase == fstest.Before {
			calls[call]++
			total++
		}
		return nil
	}))
	return calls, total
}

func age(t *testing.T, fsys fs.FS, checkpoints int64) {
	tr := mustOpen(t, fsys, checkpoint.Options{})
	for step := range checkpoints {
		tr.mustSave(t, step)
	}
}

func TestCallsDoNotGrowWithTheRootsAge(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		var newest int64
		restart := func(fsys fs.FS) {
			tr := mustOpen(t, fsys, checkpoint.Options{})
			_, err := tr.LoadCheckpoint(t.Context(), tr.part())
			require.NoError(t, err)
			newest = tr.mustSave(t, 1, 2).Number
		}
		watch := func(fsys fs.FS) {
			steps, err := watchSteps(t.Context(), fsys, checkpoint.WatchOptions{After: newest - 1, Timeout: time.Minute})
			require.NoError(t, err)
			require.Len(t, steps, 1)
		}
		age(t, fsys, 5)
		_, youngRestart := callsOf(fsys, restart)
		_, youngWatch := callsOf(fsys, watch)

		age(t, fsys, 150)
		listRoot := fstest.Call{Op: "List", Name: "."}
		calls, total := callsOf(fsys, restart)
		t.Log(total, calls[listRoot])
		require.Equal(t, youngRestart, total)
		calls, total = callsOf(fsys, watch)
		require.Equal(t, youngWatch, total)
		require.Zero(t, calls[listRoot], "a listing of the root grows with its age")
	})
}

func TestSaverWithKeepRulesReadsEachManifestOnce(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		age(t, fsys, 20)
		require.NoError(t, score(t, fsys, 3, 0.1))
		calls, _ := callsOf(fsys, func(fsys fs.FS) {
			keep := checkpoint.Policy{Last: 3, Every: 2, Best: 1, BestBy: "loss"}
			mustOpen(t, fsys, checkpoint.Options{Keep: keep}).mustSave(t, 21, 22, 23, 24, 25, 26)
		})
		manifests := 0
		for call, count := range calls {
			// Open's look at the last claim, and a claim's look at its own number, come on top.
			if call.Op == "Open" && path.Base(call.Name) == "manifest.json" && call.Name < "ckpt-00000020" {
				manifests++
				require.Equal(t, 1, count, call.Name)
			}
		}
		require.Equal(t, 19, manifests)
	})
}

package checkpoint_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func deleteManifest(t *testing.T, fsys fs.FS, n int64) (undo func()) {
	return rewrite(t, fsys, fmt.Sprintf("ckpt-%08d/manifest.json", n), func([]byte) []byte { return nil })
}

func TestDeletedManifestIsDamageAndItsDataStays(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2)
		putBack := deleteManifest(t, fsys, 2)
		tr := mustOpen(t, fsys, keepLast(1))
		job{tr}.mustLoad(t, 1, 1)
		tr.mustSave(t, 3)
		putBack()
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, fsys), "2 might have been built on 1")

		deleteManifest(t, fsys, 2)
		require.NoError(t, remove(t, fsys, 2))
		require.Empty(t, allFilesWithWitnesses(t, fsys, "ckpt-00000002"))
	})
}

// The first release left no witnesses.
func TestPinsAndChainsVouchForADeletedManifest(t *testing.T) {
	for _, options := range []checkpoint.Options{{}, keepLast(4)} {
		bucket := memfs.NewBucket()
		old := failWhen(bucket, errInjected, func(call fstest.Call) bool { return isWitness(call.Name) })
		mustOpen(t, old, checkpoint.Options{}).mustSave(t, 1)
		require.NoError(t, checkpoint.Store{FS: bucket}.Pin(t.Context(), 1))
		mustOpen(t, old, checkpoint.Options{}).mustSave(t, 2)
		mustOpen(t, old, checkpoint.Options{Incremental: true}).mustSave(t, 3)
		require.False(t, slices.ContainsFunc(allFilesWithWitnesses(t, bucket, "."), isWitness))
		undo := []func(){deleteManifest(t, bucket, 1), deleteManifest(t, bucket, 2)}

		mustOpen(t, bucket, options).mustSave(t, 4, 5)
		for _, putBack := range undo {
			putBack()
		}
		require.Equal(t, []int64{1, 2, 3, 4, 5}, loadableSteps(t, bucket))
	}
}

func TestWitnessOfAnEmptiedRootVouchesForNothing(t *testing.T) {
	bucket := memfs.NewBucket()
	finish := pauseSave(t, bucket, func(call fstest.Call) bool { return isWitness(call.Name) })
	require.NoError(t, bucket.Remove(t.Context(), "."))
	require.NoError(t, finish())

	finish = pauseSave(t, bucket, func(call fstest.Call) bool {
		return call.Op == "Create" && call.Name == "ckpt-00000002/manifest.json"
	})
	_, err := load(t.Context(), bucket, checkpoint.Newest)
	require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	require.NoError(t, finish())
}

func TestBasesOfAnUnreadableManifestStay(t *testing.T) {
	for name, harm := range map[string]func([]byte) []byte{"flip": flip, "remove": func([]byte) []byte { return nil }} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(t *testing.T, fsys fs.FS) {
				mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1)
				mustOpen(t, fsys, checkpoint.Options{Deltas: true}).mustSave(t, 2, 3, 4)
				putBack := rewrite(t, fsys, "ckpt-00000004/manifest.json", harm)
				mustOpen(t, fsys, keepLast(1)).mustSave(t, 5, 6)
				mustPrune(t, fsys, checkpoint.Policy{Last: 1})
				putBack()
				require.Equal(t, []int64{2, 3, 4, 6}, loadableSteps(t, fsys))
			})
		})
	}
}

func TestBasesOfAnUnreadableManifestStayAcrossRollbacks(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2, 3)
		mustRollBack(t, fsys, 2)
		child := mustOpen(t, fsys, checkpoint.Options{Incremental: true}).mustSave(t, 30)
		require.Equal(t, []int64{2}, child.Ancestors)
		mustRollBack(t, fsys, 1)
		putBack := deleteManifest(t, fsys, child.Number)
		mustPrune(t, fsys, checkpoint.Policy{Last: 1})
		putBack()
		require.Equal(t, []int64{1, 2, 30}, loadableSteps(t, fsys))
	})
}

func TestWriterKeepsTheDataOfAManifestThatItHadRead(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		tr := mustOpen(t, fsys, keepLast(2))
		tr.mustSave(t, 1, 2)
		putBack := deleteManifest(t, fsys, 2)
		tr.mustSave(t, 3)
		_, err := fsys.Stat(t.Context(), "ckpt-00000002/counter/amount")
		require.NoError(t, err)
		putBack()
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, fsys))
	})
}

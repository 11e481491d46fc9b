package checkpoint_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// flipInFirst changes a byte of the last file of checkpoint 1 whose name holds text.
func flipInFirst(t *testing.T, fsys fs.FS, text string) (undo func()) {
	names := slices.DeleteFunc(allFiles(t, fsys, "ckpt-00000001"), func(name string) bool { return !strings.Contains(name, text) })
	return rewrite(t, fsys, names[len(names)-1], flip)
}

func TestChangedByteInABaseIsNotBuiltOn(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		for _, deltas := range []bool{false, true} {
			t.Run(fmt.Sprintf("ranks=%d,deltas=%t", ranks, deltas), func(t *testing.T) {
				withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
					options.Keep.Last, options.Deltas, options.Incremental = 1, deltas, !deltas
					j := startRanks(t, options, slices.Repeat([]fs.FS{fsys}, ranks)...)
					j.mustStore(t, 1, 2, 3)
					flipInFirst(t, fsys, "frozen")
					j.mustSave(t, 4)
					if options.CacheDir == "" {
						require.EqualValues(t, 4, loadStep(t, fsys))
						j.mustLoad(t, 4, 0)
					} else {
						require.ErrorIs(t, j.flush(t.Context()), checkpoint.ErrCorrupt)
					}
					j.mustStore(t, 5)
					require.Equal(t, []int64{5}, loadableSteps(t, fsys))
				})
			})
		}
	}
}

// frozenFiles is state of sixteen files of a kilobyte, which never change.
type frozenFiles struct{ counter }

func (*frozenFiles) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot := &checkpoint.Snapshot{Kind: "frozen"}
	for i := range 16 {
		data := make([]byte, 1024)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(data)
		snapshot.Files = append(snapshot.Files, textFile(fmt.Sprint("layer", i), string(data)))
	}
	return snapshot, nil
}

func TestLargeBaseIsReadWholeOnlyBeforeTheOlderChainGoes(t *testing.T) {
	var reads atomic.Int64
	read := make([]atomic.Bool, 16)
	view := failWhen(memfs.NewBucket(), nil, func(call fstest.Call) bool {
		var layer int
		_, name, _ := strings.Cut(call.Name, "/layer")
		if n, _ := fmt.Sscanf(name, "%d", &layer); n == 1 && call.Op == "Open" && call.Phase == fstest.Before {
			reads.Add(1)
			read[layer].Store(true)
		}
		return false
	})
	tr := startAlone(t, view, checkpoint.Options{Incremental: true, Keep: checkpoint.Policy{Last: 3}})
	tr.SetRecheckBytes(4096)
	var counts []int64
	for save := range 7 {
		if save == 3 {
			clear(read)
		}
		_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: new(frozenFiles)})
		require.NoError(t, err)
		counts = append(counts, reads.Swap(0))
	}
	// The prune after the third save is the first to keep only this chain.
	require.Equal(t, []int64{0, 4, 16, 4, 4, 4, 4}, counts)
	for layer := range read {
		require.True(t, read[layer].Load(), "the last four saves passed over layer %d", layer)
	}
}

func TestVerifyRecordsWhatItFinds(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Deltas = true
		j := startRanks(t, options, fsys)
		j.mustStore(t, 1, 2)
		isMarkedAfterVerify := func(view fs.FS, wantDamage int) bool {
			damage, err := checkpoint.Store{FS: view}.Verify(t.Context(), checkpoint.Newest)
			require.NoError(t, err)
			require.Len(t, damage, wantDamage)
			infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
			require.NoError(t, err)
			return infos[1].Problem != nil
		}
		undo := flipInFirst(t, fsys, "frozen")
		require.False(t, isMarkedAfterVerify(failWhen(fsys, errInjected, func(call fstest.Call) bool { return call.Op == "Create" }), 1))
		require.True(t, isMarkedAfterVerify(fsys, 1))
		undo()
		require.False(t, isMarkedAfterVerify(fsys, 0))

		flipInFirst(t, fsys, "frozen")
		require.True(t, isMarkedAfterVerify(fsys, 1))
		j.mustStore(t, 3)
		require.EqualValues(t, 3, loadStep(t, fsys), "the running writer has built on it")
	})
}

func TestAsyncDeltaOnAChangedByteFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		j := startRanks(t, checkpoint.Options{Deltas: true, Keep: checkpoint.Policy{Last: 1}}, bucket)
		j.mustStore(t, 1)
		flipInFirst(t, bucket, "frozen")
		require.ErrorIs(t, j.saveAndUpload(t.Context(), 2, true), checkpoint.ErrCorrupt)
		require.NoError(t, j.saveAndUpload(t.Context(), 3, true))
		require.Equal(t, []int64{3}, loadableSteps(t, bucket))
	})
}

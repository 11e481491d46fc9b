package compat

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// The stores in testdata/format2 and format3 are never rewritten either. Each is kept as an
// archive, since its lists may be long and alike.

// openArchive returns a copy of a golden store. With -record it first has write make a missing one.
func openArchive(t *testing.T, name string, write func(root fs.FS)) fs.FS {
	archive := filepath.Join("testdata", name+".zip")
	if _, err := os.Stat(archive); *record && err != nil {
		dir, zipped := t.TempDir(), new(bytes.Buffer)
		write(fs.Local(dir))
		w := zip.NewWriter(zipped)
		require.NoError(t, errors.Join(w.AddFS(os.DirFS(dir)), w.Close(), os.WriteFile(archive, zipped.Bytes(), 0o666)))
	}
	r, err := zip.OpenReader(archive)
	require.NoError(t, err)
	defer r.Close()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, r))
	return fs.Local(dir)
}

func TestGoldenRollbackAndAnnotationLoad(t *testing.T) {
	store := checkpoint.Store{FS: openArchive(t, "format2/rollback", func(root fs.FS) {
		require.NoError(t, writeGolden(t, root.String(), checkpoint.Options{}, newDenseModel(t, 0, 1)))
		_, err := checkpoint.Store{FS: root}.Annotate(t.Context(), 1, trainstatus.Metrics{"accuracy": 0.5}, map[string]string{"judge": "é"})
		require.NoError(t, err)
		_, err = checkpoint.Store{FS: root}.Rollback(t.Context(), 2, checkpoint.RollbackOptions{})
		require.NoError(t, err)
	})}
	got, want := newDenseModel(t, 0, 1), newDenseModel(t, 0, 1)
	_, err := store.Load(t.Context(), checkpoint.Newest, got.parts()...)
	require.NoError(t, errors.Join(err, want.advance(2)))
	require.Equal(t, want.contents(), got.contents())

	infos, err := store.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 3)
	require.InDelta(t, 0.5, infos[0].Status.Metrics["accuracy"], 0)
	require.Equal(t, "é", infos[0].Status.Labels["judge"])
	require.True(t, infos[2].Abandoned)
}

// Two ranks hold a half of so many tensors that they take detail files.
const goldenTensors = 10_001

func saveHalves(t *testing.T, root fs.FS, rank int) error {
	scope := new(tensor.Scope)
	options := checkpoint.Options{Compress: true, Incremental: true, Ranks: checkpoint.Ranks{Rank: rank, WorldSize: 2, Launch: "golden"}}
	saver, err := checkpoint.Open(t.Context(), root, options)
	for i := range goldenTensors {
		half := tensor.Shard{Whole: []int64{2}, Offset: []int64{int64(rank)}}
		err = errors.Join(err, scope.AddShard(fmt.Sprint(i), tensor.Of([]uint8{uint8(i + rank)}, 1), half))
	}
	for step := int64(1); step <= 2 && err == nil; step++ {
		_, err = saver.SaveCheckpoint(t.Context(), statusAt(step), checkpoint.Part{Name: "model", State: scope})
	}
	return err
}

func TestGoldenDetailFilesLoad(t *testing.T) {
	root := openArchive(t, "format2/details", func(root fs.FS) {
		var ranks sync.WaitGroup
		for rank := range 2 {
			ranks.Go(func() { assert.NoError(t, saveHalves(t, root, rank)) })
		}
		ranks.Wait()
	})
	scope := new(tensor.Scope)
	for i := range goldenTensors {
		require.NoError(t, scope.Add(fmt.Sprint(i), tensor.New(tensor.U8, 2)))
	}
	info, err := checkpoint.Store{FS: root}.Load(t.Context(), 2, checkpoint.Part{Name: "model", State: scope})
	require.NoError(t, err)
	require.Equal(t, []int64{1}, info.Ancestors)
	for i := range goldenTensors {
		require.Equal(t, []byte{uint8(i), uint8(i + 1)}, scope.Get(fmt.Sprint(i)).Bytes())
	}
}

func TestGoldenDivergedCheckpointIsPassedOver(t *testing.T) {
	weights, scope := []float32{1}, new(tensor.Scope)
	require.NoError(t, scope.Add("weights", tensor.Of(weights, 1)))
	part := checkpoint.Part{Name: "model", State: scope}
	root := openArchive(t, "format3/diverged", func(root fs.FS) {
		saver, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
		require.NoError(t, err)
		for step, weight := range []float64{7, math.NaN()} {
			weights[0] = float32(weight)
			_, err = saver.SaveCheckpoint(t.Context(), statusAt(int64(step+1)), part)
			require.NoError(t, err)
		}
	})
	info, err := checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, part)
	require.NoError(t, err)
	require.Equal(t, []float32{7}, weights)
	require.ErrorIs(t, errors.Join(info.Skipped...), checkpoint.ErrDiverged)

	t.Run("earlier releases refuse it", func(t *testing.T) {
		testenv.Need(t, "CKPT_TEST_LONG")
		for _, commit := range []string{"d196374", "0860677"} {
			old := filepath.Join(build(t, testenv.ExtractCommit(t, commit), "./cmd/ckpt"), "ckpt")
			for _, args := range [][]string{{"prune", root.String(), "--keep-last", "1"}, {"restore", root.String(), t.TempDir()}} {
				out, err := exec.Command(old, args...).CombinedOutput()
				require.Error(t, err)
				require.Contains(t, string(out), "has format 3")
			}
		}
	})
}

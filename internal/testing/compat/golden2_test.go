package compat

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// The stores in testdata/format2 are never rewritten either. Each is kept as an archive,
// since its lists are long and alike.

// openGolden2 returns a copy of a golden store. With -record it first has write make a missing one.
func openGolden2(t *testing.T, name string, write func(root fs.FS)) fs.FS {
	archive := filepath.Join("testdata", "format2", name+".zip")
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
	store := checkpoint.Store{FS: openGolden2(t, "rollback", func(root fs.FS) {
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
	root := openGolden2(t, "details", func(root fs.FS) {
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

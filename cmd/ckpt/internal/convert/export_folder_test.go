package convert

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/trainstatus"
)

type parts = []checkpoint.Part

func saveRanks(t *testing.T, ranks ...parts) *checkpoint.Checkpoint {
	store := checkpoint.Store{FS: memfs.NewDisk()}
	var group errgroup.Group
	for rank, own := range ranks {
		group.Go(func() error {
			saver, err := checkpoint.Open(t.Context(), store.FS, checkpoint.Options{Ranks: checkpoint.Ranks{Rank: rank, WorldSize: len(ranks), Launch: "test"}})
			if err == nil {
				_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, own...)
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
	c, err := store.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	return c
}

func (files tree) parts(t *testing.T, name string) parts {
	return parts{{Name: name, State: checkpoint.Dir{Path: files.write(t)}}}
}

func pythonState(t *testing.T, state string, stored tensors) parts {
	values := tree{"value.json": `{"format": 1, "state": ` + state + `}`}
	return append(values.parts(t, pystate.ValuesPart), tree{"tensors.safetensors": stored.file(t)}.parts(t, pystate.TensorsPart)...)
}

// readFolder returns the weights as from_pretrained finds them, and the names of all files.
func readFolder(t *testing.T, fsys fs.FS, dir string) (map[string][]float32, []string) {
	_, names, err := fs.ListNames(t.Context(), fsys, dir)
	require.NoError(t, err)
	var index weightIndex
	if text, err := fs.ReadFile(t.Context(), fsys, dir+"/"+indexFile); err == nil {
		require.NoError(t, json.Unmarshal(text, &index))
	}
	weights := map[string][]float32{}
	for _, name := range names {
		if !strings.HasSuffix(name, ".safetensors") {
			continue
		}
		data, err := fs.ReadFile(t.Context(), fsys, dir+"/"+name)
		require.NoError(t, err)
		require.Contains(t, string(data), `"__metadata__":{"format":"pt"}`)
		for key, values := range decodeFile(t, data).floats() {
			require.True(t, name == weightsFile || index.WeightMap[key] == name, key)
			weights[key] = values
		}
	}
	return weights, names
}

// planTrainersFolder plans two shards of a folder that two ranks have committed.
func planTrainersFolder(t *testing.T) *FolderExport {
	c := saveRanks(t,
		tree{
			indexFile: `{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}`, configFile: "{}",
			"1.safetensors": tensors{"a": vector(1)}.file(t), "optimizer.safetensors": tensors{"m": vector(9)}.file(t), "trainer_state.json": "{}",
		}.parts(t, checkpoint.DirPart),
		tree{
			"2.safetensors": tensors{"b": vector(2), "c": vector(3, 4, 5)}.file(t), configFile: "{}", "tokenizer.json": "{}", "rng_state_1.pth": "",
		}.parts(t, checkpoint.DirPart))
	export, err := PlanFolderExport(t.Context(), c, FolderOptions{ShardSize: 8})
	require.NoError(t, err)
	return export
}

func TestFolderExportOnEveryStore(t *testing.T) {
	export := planTrainersFolder(t)
	testenv.Roots(t, func(t *testing.T, root string) {
		fsys, closeFS, err := fsurl.Open(t.Context(), root)
		require.NoError(t, err)
		defer func() { require.NoError(t, closeFS()) }()
		require.NoError(t, fs.Mkdir(t.Context(), fsys, "out"))
		require.NoError(t, export.Create(t.Context(), fsys, "out"))
		require.ErrorIs(t, export.Create(t.Context(), fsys, "out"), fs.ErrExist)

		weights, names := readFolder(t, fsys, "out")
		require.Equal(t, map[string][]float32{"a": {1}, "b": {2}, "c": {3, 4, 5}}, weights)
		require.Equal(t, []string{configFile, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", indexFile, "tokenizer.json"}, names)
	})
}

// A lossyStore loses the reply to one Create, and shows the test what a kill before it would leave.
type lossyStore struct {
	fs.FS
	untilLoss int
	beforeIt  func()
}

var errLost = errors.New("the reply was lost")

func (s *lossyStore) Create(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
	s.untilLoss--
	if s.untilLoss != 0 {
		return s.FS.Create(ctx, name, size, write)
	}
	s.beforeIt()
	return errors.Join(s.FS.Create(ctx, name, size, write), errLost)
}

type lossyDisk struct {
	*lossyStore
	disk fs.DirFS
}

func (d lossyDisk) Mkdir(ctx context.Context, dir string) error { return d.disk.Mkdir(ctx, dir) }

func (d lossyDisk) Rename(ctx context.Context, from, to string) error {
	return d.disk.Rename(ctx, from, to)
}

func TestFailedFolderExportLeavesNothing(t *testing.T) {
	export := planTrainersFolder(t)
	for i := range 2 * len(export.files) {
		hasRename, disk := i%2 == 0, fs.Local(t.TempDir())
		store := &lossyStore{FS: disk, untilLoss: 1 + i/2, beforeIt: func() {
			_, names := readNames(t, disk)
			require.NotContains(t, names, "out/"+indexFile)
			require.False(t, hasRename && strings.Contains(fmt.Sprint(names), "out/"), names)
		}}
		var fsys fs.FS = store
		if hasRename {
			fsys = lossyDisk{store, disk}
		}
		require.ErrorIs(t, export.Create(t.Context(), fsys, "out"), errLost)
		hasFolders, names := readNames(t, disk)
		require.Empty(t, names)
		require.False(t, hasRename && hasFolders)
	}
}

func readNames(t *testing.T, fsys fs.FS) (hasFolders bool, files []string) {
	require.NoError(t, fs.Walk(t.Context(), fsys, ".", func(name string, entry fs.Entry) error {
		if entry.IsDir {
			hasFolders = true
		} else {
			files = append(files, name)
		}
		return nil
	}))
	return hasFolders, files
}

func TestFolderExportOfAPythonState(t *testing.T) {
	const state = `{"ema": {"w": {"$tensor": "ema.w"}}, "model_2": {"x": {"$tensor": "ema.w"}}, "model": {"$ordered_dict": [
		["_orig_mod.w", {"$tensor": "ema.w"}], ["head", {"$tensor": "ema.w"}], ["own", {"$tensor": "rank-%d/own"}]]}}`
	first := pythonState(t, fmt.Sprintf(state, 0), tensors{"ema.w": vector(1), "rank-0/own": vector(2)})
	first = append(first, tree{configFile: "{}", tensorNamesFile: `["w", "head"]`}.parts(t, pretrainedPart)...)
	c := saveRanks(t, first, pythonState(t, fmt.Sprintf(state, 1), tensors{"rank-1/own": vector(2)}))

	export, err := PlanFolderExport(t.Context(), c, FolderOptions{})
	require.NoError(t, err)
	out := fs.Local(t.TempDir())
	require.NoError(t, export.Create(t.Context(), out, "out"))
	weights, names := readFolder(t, out, "out")
	require.Equal(t, map[string][]float32{"w": {1}, "head": {1}, "own": {2}}, weights)
	require.Equal(t, []string{configFile, weightsFile}, names)

	_, err = PlanFolderExport(t.Context(), c, FolderOptions{Model: "ema"})
	require.ErrorContains(t, err, "lacks 1 of its tensors, such as head")
}

func TestFolderExportRefusesPartOfAModel(t *testing.T) {
	one, other := tensors{"a": vector(1)}, tensors{"b": vector(2)}
	folder := func(files tree) parts { return files.parts(t, checkpoint.DirPart) }
	const index = `{"weight_map": {"a": "1.safetensors", "b": "%d.safetensors"}}`
	for want, ranks := range map[string][]parts{
		"its shard 2.safetensors is missing":    {folder(tree{indexFile: fmt.Sprintf(index, 2), "1.safetensors": one.file(t)})},
		`"b" is not in 1.safetensors`:           {folder(tree{indexFile: fmt.Sprintf(index, 1), "1.safetensors": one.file(t)})},
		"has neither model.safetensors":         {folder(tree{"other.safetensors": one.file(t)})},
		"00002-of-00002.safetensors is missing": {folder(tree{"model-00001-of-00002.safetensors": one.file(t)})},
		"model.safetensors differs":             {folder(tree{weightsFile: one.file(t)}), folder(tree{weightsFile: other.file(t)})},
		"w differs":                             {pythonState(t, `{"model": {"w": {"$tensor": "a"}}}`, one), pythonState(t, `{"model": {"w": {"$tensor": "b"}}}`, other)},
		"q is not stored as a plain tensor":     {pythonState(t, `{"model": {"w": {"$tensor": "a"}, "q": {"$pickle": ""}}}`, one)},
		`may start with one of ["net"]`:         {pythonState(t, `{"net": {"w": {"$tensor": "a"}}}`, one)},
		"neither a committed folder":            {{one.part(t, "model")}},
	} {
		_, err := PlanFolderExport(t.Context(), saveRanks(t, ranks...), FolderOptions{})
		require.ErrorContains(t, err, want)
	}
}

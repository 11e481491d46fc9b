package convert

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
)

// A model is what from_pretrained needs, by the names that it expects.
type model struct {
	weights map[string]array
	// files are the configuration and the tokenizer.
	files map[string]*checkpoint.StoredFile
	// adapters, if set, is all that is exported of the weights.
	adapters adapters
	notes    []string
}

func findModel(ctx context.Context, c *checkpoint.Checkpoint, where string) (*model, error) {
	m, err := findModelIn(ctx, c, where)
	if err != nil {
		return nil, fmt.Errorf("checkpoint %d: %w", c.Info.Number, err)
	}
	return m, nil
}

func findModelIn(ctx context.Context, c *checkpoint.Checkpoint, where string) (*model, error) {
	m := &model{weights: map[string]array{}, files: map[string]*checkpoint.StoredFile{}}
	switch {
	case pystate.IsState(c):
		return m, m.takeFromState(ctx, c, cmp.Or(where, "model"))
	case c.Source(checkpoint.DirPart) != nil:
		return m, m.takeFromFolder(ctx, c.Source(checkpoint.DirPart), path.Clean(where))
	}
	return nil, errors.New("it is neither a committed folder nor a Python state")
}

// A mergedFolder holds, for each name, the file of every rank that saved one.
type mergedFolder map[string][]*checkpoint.StoredFile

func mergeFolder(src *checkpoint.Source, dir string) mergedFolder {
	folder := mergedFolder{}
	for _, share := range src.Shares {
		for _, file := range share.Files {
			if name, isInside := strings.CutPrefix(file.Name(), dir+"/"); isInside || dir == "." {
				folder[name] = append(folder[name], file)
			}
		}
	}
	return folder
}

// file fails unless all that saved the file saved the same.
func (f mergedFolder) file(ctx context.Context, name string) (*checkpoint.StoredFile, error) {
	first := f[name][0]
	for _, other := range f[name][1:] {
		if err := checkSameOnRanks(ctx, name, copyOf(first), copyOf(other)); err != nil {
			return nil, err
		}
	}
	return first, nil
}

func (m *model) takeFromFolder(ctx context.Context, src *checkpoint.Source, dir string) (err error) {
	if err := m.takeWeights(ctx, src, dir); err != nil {
		return err
	}
	folder := mergeFolder(src, dir)
	for name := range folder {
		if isConfigOrTokenizer(name) {
			m.files[name], err = folder.file(ctx, name)
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// takeWeights chooses among the models of a folder as from_pretrained does.
func (m *model) takeWeights(ctx context.Context, src *checkpoint.Source, dir string) error {
	folder := openStoredFolder(checkpoint.DirPart, src)
	for _, isEntrance := range []func(string) bool{
		func(name string) bool { return name == weightsFile },
		func(name string) bool { return name == indexFile },
		func(name string) bool {
			return strings.HasPrefix(name, "model-") && weights.ShardName.MatchString(name)
		},
		weights.RankName.MatchString,
		func(name string) bool { return name == adapterWeightsFile },
	} {
		chosen := folder.Folder
		chosen.Files = slices.DeleteFunc(slices.Clone(chosen.Files), func(f *weights.File) bool {
			return path.Dir(f.Name) != dir || !isEntrance(path.Base(f.Name))
		})
		if len(chosen.Files) > 0 {
			err := m.takeFirstSet(ctx, folder, chosen.Sets(ctx), mergeFolder(src, "."))
			if path.Base(chosen.Files[0].Name) == adapterWeightsFile {
				m.asAdapter()
			}
			return err
		}
	}
	return fmt.Errorf("its folder %q has neither %s nor shards of it, nor %s; --model names another folder", dir, weightsFile, adapterWeightsFile)
}

// takeFirstSet fails unless the other sets are the copies of other ranks.
func (m *model) takeFirstSet(ctx context.Context, folder *storedFolder, sets []*weights.Set, copies mergedFolder) error {
	set := sets[0]
	arrays, err := folder.arraysOfSet(ctx, set)
	if err != nil {
		return err
	}
	if len(arrays) == 0 {
		return errors.New("the model has no tensors")
	}
	names := map[string]bool{set.First.Name: true}
	for _, file := range set.Files {
		names[file.Name] = true
	}
	for _, other := range sets {
		if !names[other.First.Name] {
			return fmt.Errorf("%s and %s are of different models, and no index says which counts", set.First.Label, other.First.Label)
		}
	}
	for name := range names {
		if _, err := copies.file(ctx, name); err != nil {
			return err
		}
	}
	m.weights, m.notes = byName(arrays, ownName), set.Notes
	return nil
}

func isConfigOrTokenizer(name string) bool {
	if dir := path.Dir(name); dir != "." {
		return dir == "additional_chat_templates"
	}
	extensions := []string{".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm", ".codes"}
	return slices.Contains(extensions, path.Ext(name)) && name != "trainer_state.json" && !strings.Contains(name, ".index.")
}

func (m *model) checkHas(names []string) error {
	missing := slices.DeleteFunc(names, func(name string) bool { _, has := m.weights[name]; return has })
	if len(missing) > 0 {
		return fmt.Errorf("the model lacks %d of its tensors, such as %s", len(missing), missing[0])
	}
	return nil
}

// splitIntoShards returns at least one shard.
func (m *model) splitIntoShards(shardSize int64) [][]array {
	var shards [][]array
	var shard []array
	var size int64
	for _, name := range slices.Sorted(maps.Keys(m.weights)) {
		a := m.weights[name]
		if len(shard) > 0 && size+a.size > shardSize {
			shards, shard, size = append(shards, shard), nil, 0
		}
		shard = append(shard, a)
		size += a.size
	}
	return append(shards, shard)
}

// checkSameOnRanks refuses what may be slices of a model that only its trainer can join.
func checkSameOnRanks(ctx context.Context, name string, writeOne, writeOther func(context.Context, io.Writer) error) error {
	one, other := sha256.New(), sha256.New()
	if err := errors.Join(writeOne(ctx, one), writeOther(ctx, other)); err != nil {
		return err
	}
	if !bytes.Equal(one.Sum(nil), other.Sum(nil)) {
		return fmt.Errorf("%s differs among the ranks, so none of them need have the whole model", name)
	}
	return nil
}

func copyOf(file *checkpoint.StoredFile) func(context.Context, io.Writer) error {
	return func(ctx context.Context, w io.Writer) error {
		r := file.Open(ctx, 0, -1)
		defer r.Close()
		_, err := io.Copy(w, r)
		return err
	}
}

func readJSON(ctx context.Context, file *checkpoint.StoredFile, value any) error {
	text, err := file.ReadAll(ctx)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, value); err != nil {
		return fmt.Errorf("read %s: %w", file.Name(), err)
	}
	return nil
}

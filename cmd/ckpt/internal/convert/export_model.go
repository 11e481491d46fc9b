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
	"github.com/ckpt/ckpt/tensor"
)

// A model is what from_pretrained needs, by the names that it expects.
type model struct {
	weights map[string]*tensor.Stored
	// files are the configuration and the tokenizer.
	files map[string]*checkpoint.StoredFile
}

func findModel(ctx context.Context, c *checkpoint.Checkpoint, where string) (*model, error) {
	m := &model{weights: map[string]*tensor.Stored{}, files: map[string]*checkpoint.StoredFile{}}
	switch {
	case c.Source(tensorsPart) != nil && c.Source(valuesPart) != nil:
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
	if len(f[name]) == 0 {
		return nil, fmt.Errorf("the model lacks its file %s", name)
	}
	first := f[name][0]
	for _, other := range f[name][1:] {
		if err := checkSameOnRanks(ctx, name, copyOf(first), copyOf(other)); err != nil {
			return nil, err
		}
	}
	return first, nil
}

func (m *model) takeFromFolder(ctx context.Context, src *checkpoint.Source, dir string) (err error) {
	folder := mergeFolder(src, dir)
	switch {
	case folder[weightsFile] != nil: // from_pretrained prefers it too
		err = m.takeWeightsFile(ctx, folder, weightsFile)
	case folder[indexFile] != nil:
		err = m.takeIndexedWeights(ctx, folder)
	default:
		err = fmt.Errorf("its folder %q has neither %s nor %s; --model names another folder", dir, weightsFile, indexFile)
	}
	if err == nil && len(m.weights) == 0 {
		err = errors.New("the model has no tensors")
	}
	if err != nil {
		return err
	}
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

func (m *model) takeIndexedWeights(ctx context.Context, folder mergedFolder) error {
	file, err := folder.file(ctx, indexFile)
	if err != nil {
		return err
	}
	var index weightIndex
	if err := readJSON(ctx, file, &index); err != nil {
		return err
	}
	for _, name := range slices.Compact(slices.Sorted(maps.Values(index.WeightMap))) {
		if err := m.takeWeightsFile(ctx, folder, name); err != nil {
			return err
		}
	}
	return m.checkHas(slices.Sorted(maps.Keys(index.WeightMap)))
}

func (m *model) takeWeightsFile(ctx context.Context, folder mergedFolder, name string) error {
	file, err := folder.file(ctx, name)
	if err != nil {
		return err
	}
	tensors, err := tensor.Catalog(ctx, &checkpoint.Source{Shares: []*checkpoint.Share{{Files: []*checkpoint.StoredFile{file}}}})
	for _, t := range tensors {
		if m.weights[t.Name] != nil {
			return fmt.Errorf("two of the model's files hold %s", t.Name)
		}
		m.weights[t.Name] = t
	}
	return err
}

func isConfigOrTokenizer(name string) bool {
	if dir := path.Dir(name); dir != "." {
		return dir == "additional_chat_templates"
	}
	extensions := []string{".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm", ".codes"}
	return slices.Contains(extensions, path.Ext(name)) && name != "trainer_state.json" && !strings.HasSuffix(name, ".index.json")
}

func (m *model) checkHas(names []string) error {
	missing := slices.DeleteFunc(names, func(name string) bool { return m.weights[name] != nil })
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
		t := m.weights[name]
		if len(shard) > 0 && size+t.Size() > shardSize {
			shards, shard, size = append(shards, shard), nil, 0
		}
		shard = append(shard, array{names: [3]string{ownName: name}, dtype: string(t.DType), shape: t.Shape, size: t.Size(), stored: t})
		size += t.Size()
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

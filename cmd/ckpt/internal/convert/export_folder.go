package convert

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// The names that from_pretrained looks for.
const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
	indexFile   = "model.safetensors.index.json"
)

// FolderOptions configure PlanFolderExport.
type FolderOptions struct {
	// Model is a path with dots in a Python state, by default "model", or a subfolder
	// of a committed folder, by default its top.
	Model string
	// ShardSize bounds the tensors of one file, unless it has only one. The default is 5 GB.
	ShardSize int64
	Blend     Blend
}

// A FolderExport is a folder for from_pretrained that is laid out and not yet written.
type FolderExport struct {
	Tensors   []safetensors.Entry
	Size      int64
	HasConfig bool
	// Notes tells of tensors that were passed over.
	Notes []string

	// files ends with the one without which from_pretrained finds no weights.
	files []checkpoint.File
}

// A weightIndex is the contents of indexFile.
type weightIndex struct {
	Metadata struct {
		TotalSize int64 `json:"total_size"`
	} `json:"metadata"`
	// WeightMap gives each tensor's file.
	WeightMap map[string]string `json:"weight_map"`
}

// PlanFolderExport finds one whole model in a committed folder or a Python state.
func PlanFolderExport(ctx context.Context, c *checkpoint.Checkpoint, opts FolderOptions) (*FolderExport, error) {
	m, err := findModel(ctx, c, opts.Model)
	if err != nil {
		return nil, err
	}
	notes, err := opts.Blend.apply(c, m.weights, func(other *checkpoint.Checkpoint) (map[string]array, error) {
		m, err := findModel(ctx, other, opts.Model)
		if err != nil {
			return nil, err
		}
		return m.weights, nil
	})
	if err != nil {
		return nil, err
	}
	e := &FolderExport{Notes: append(m.notes, notes...)}
	for _, name := range slices.Sorted(maps.Keys(m.files)) {
		e.HasConfig = e.HasConfig || name == configFile || path.Base(name) == adapterConfigFile
		if name != configFile || opts.Blend.DType == "" {
			e.add(name, m.files[name].Size(), copyOf(m.files[name]))
			continue
		}
		config, err := m.files[name].ReadAll(ctx)
		if err != nil {
			return nil, err
		}
		e.addText(name, configuredDType.ReplaceAll(config, []byte("${1}"+floatNames[opts.Blend.DType][0]+`"`)))
	}
	if m.adapters != nil {
		return e, e.addAdapters(m)
	}
	return e, e.addWeights(m.splitIntoShards(cmp.Or(opts.ShardSize, 5e9)))
}

// configuredDType is where a configuration, or one within it, names the type that from_pretrained converts to.
var configuredDType = regexp.MustCompile(`("(?:torch_)?dtype"\s*:\s*")b?float\d\d"`)

func (e *FolderExport) addText(name string, text []byte) {
	e.add(name, int64(len(text)), func(_ context.Context, w io.Writer) error {
		_, err := w.Write(text)
		return err
	})
}

func (e *FolderExport) add(name string, size int64, write func(context.Context, io.Writer) error) {
	e.files = append(e.files, checkpoint.File{Name: name, SizeHint: size, Write: write})
	e.Size += size
}

func (e *FolderExport) addWeights(shards [][]array) error {
	index := weightIndex{WeightMap: map[string]string{}}
	for i, arrays := range shards {
		shard, err := layOutFile(arrays, ownName)
		if err != nil {
			return err
		}
		e.Tensors = append(e.Tensors, shard.Tensors...)
		if len(shards) == 1 {
			e.add(weightsFile, shard.Size, shard.Write)
			return nil
		}
		name := fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, len(shards))
		e.add(name, shard.Size, shard.Write)
		for _, t := range shard.Tensors {
			index.WeightMap[t.Name] = name
			index.Metadata.TotalSize += t.Size
		}
	}
	text, err := json.MarshalIndent(index, "", "  ")
	e.addText(indexFile, text)
	return err
}

// Create writes the folder, or fails with fs.ErrExist if dir holds anything.
//
// Where there is a rename, the folder appears whole or not at all. On an object store
// from_pretrained finds no weights until it is whole, and a failure removes the files.
func (e *FolderExport) Create(ctx context.Context, fsys fs.FS, dir string) error {
	entries, err := fsys.List(ctx, dir)
	if err != nil || len(entries) > 0 {
		return cmp.Or(err, fs.ErrExist)
	}
	dirs, hasRename := fsys.(fs.DirFS)
	if !hasRename {
		return e.createFiles(ctx, fsys, dir)
	}
	stage := path.Join(path.Dir(dir), stagePrefix+uuid.NewString())
	err = e.createFiles(ctx, fsys, stage)
	if err == nil {
		err = dirs.Rename(ctx, stage, dir)
	}
	if err != nil {
		return errors.Join(err, fsys.Remove(context.WithoutCancel(ctx), stage))
	}
	return nil
}

func (e *FolderExport) createFiles(ctx context.Context, fsys fs.FS, dir string) error {
	var ours []string
	for _, file := range e.files {
		name := path.Join(dir, file.Name)
		err := fsys.Create(ctx, name, file.SizeHint, func(w io.Writer) error { return file.Write(ctx, w) })
		if !errors.Is(err, fs.ErrExist) {
			ours = append(ours, name) // a call that failed may still have taken effect
		}
		if err != nil {
			return errors.Join(err, removeBackward(context.WithoutCancel(ctx), fsys, ours))
		}
	}
	return nil
}

// removeBackward stops at a failure, so that weights never outlast their configuration.
func removeBackward(ctx context.Context, fsys fs.FS, names []string) error {
	for _, name := range slices.Backward(names) {
		if err := fsys.Remove(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

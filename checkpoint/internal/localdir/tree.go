package localdir

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A Tree is stored files arranged as they will be on local disk.
type Tree struct {
	files       map[string]*chunk.File
	executables map[string]bool
	dirs        []string
}

// NewTree returns an empty Tree.
func NewTree() *Tree {
	return &Tree{files: map[string]*chunk.File{}, executables: map[string]bool{}}
}

// AddFiles puts files under dir. A name may come twice only with the same bytes.
func (t *Tree) AddFiles(dir string, files []*chunk.File) error {
	t.dirs = append(t.dirs, dir)
	for _, file := range files {
		name := path.Join(dir, file.Name())
		if other := t.files[name]; other != nil && !other.HasSameContent(file) {
			return incompatible.Errorf("ranks saved different files named %q, so they cannot be merged", name)
		}
		t.files[name] = file
	}
	return nil
}

// AddMeta applies a Meta, in JSON, to what lies under dir.
func (t *Tree) AddMeta(dir string, encoded []byte) error {
	var meta Meta
	if err := json.Unmarshal(encoded, &meta); err != nil {
		return incompatible.Errorf("folder description: %v", err)
	}
	for _, name := range meta.EmptyDirs {
		if !format.IsBelowRoot(string(name)) {
			return incompatible.Errorf("folder %q leaves the target", name)
		}
		t.dirs = append(t.dirs, path.Join(dir, string(name)))
	}
	for _, name := range meta.Executables {
		t.executables[path.Join(dir, string(name))] = true
	}
	return nil
}

// Size returns the bytes in all files.
func (t *Tree) Size() (size int64) {
	for _, file := range t.files {
		size += file.Size()
	}
	return size
}

// Stage writes the tree to a hidden folder, ready to become target, which must be
// missing or empty.
func (t *Tree) Stage(ctx context.Context, target string) (*Placement, error) {
	p, err := newPlacement(ctx, target)
	if err != nil {
		return nil, err
	}
	if err := t.write(ctx, p.stage); err != nil {
		p.Undo()
		return nil, err
	}
	return p, nil
}

// manyFiles is where a sync for each file costs more than one of the whole filesystem
// is likely to, which also waits for what other programs have written.
const manyFiles = 256

func (t *Tree) write(ctx context.Context, root string) error {
	if len(t.files) < manyFiles {
		return t.writeTo(ctx, fs.Local(root))
	}
	return fs.Local(root).SyncTogether(func(disk *fs.LocalFS) error { return t.writeTo(ctx, disk) })
}

func (t *Tree) writeTo(ctx context.Context, disk *fs.LocalFS) error {
	for _, dir := range t.dirs {
		if err := disk.Mkdir(ctx, dir); err != nil {
			return err
		}
	}
	names := slices.Sorted(maps.Keys(t.files))
	return parallel.Each(ctx, chunk.ParallelFiles, len(names), func(ctx context.Context, i int) error {
		name, file := names[i], t.files[names[i]]
		err := disk.Create(ctx, name, file.Size(), func(w io.Writer) error { return file.CopyTo(ctx, w) })
		if err != nil || !t.executables[name] {
			return err
		}
		return makeExecutable(filepath.Join(disk.String(), name))
	})
}

// makeExecutable lets whoever may read the file run it.
func makeExecutable(name string) error {
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	return os.Chmod(name, info.Mode()|info.Mode()&0o444>>2)
}

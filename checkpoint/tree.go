package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

const restorePrefix = ".ckpt-restore-"

// A tree is stored files arranged as they will be on local disk.
type tree struct {
	files       map[string]*StoredFile
	executables map[string]bool
	dirs        []string
}

func newTree() *tree {
	return &tree{files: map[string]*StoredFile{}, executables: map[string]bool{}}
}

func (t *tree) add(dir string, share *Share) error {
	t.dirs = append(t.dirs, dir)
	for _, file := range share.Files {
		name := path.Join(dir, file.Name())
		if other := t.files[name]; other != nil && !bytes.Equal(other.record.content().Checksums, file.record.content().Checksums) {
			return incompatiblef("ranks saved different files named %q, so they cannot be merged", name)
		}
		t.files[name] = file
	}
	if share.Kind != dirKind || share.Meta == nil {
		return nil
	}
	var meta dirMeta
	if err := json.Unmarshal(share.Meta, &meta); err != nil {
		return incompatiblef("folder description: %v", err)
	}
	for _, name := range meta.EmptyDirs {
		if !isBelowRoot(string(name)) {
			return incompatiblef("folder %q leaves the target", name)
		}
		t.dirs = append(t.dirs, path.Join(dir, string(name)))
	}
	for _, name := range meta.Executables {
		t.executables[path.Join(dir, string(name))] = true
	}
	return nil
}

// stage writes the tree to a hidden folder, from which Overwrite moves it to target.
func (t *tree) stage(ctx context.Context, target string) (*Staged, error) {
	p, err := newPlacement(ctx, target)
	if err != nil {
		return nil, err
	}
	if err := t.write(ctx, p.stage); err != nil {
		p.undo()
		return nil, err
	}
	return &Staged{Overwrite: p.move, Discard: p.undo}, nil
}

func (t *tree) write(ctx context.Context, root string) error {
	disk := fs.Local(root)
	for _, dir := range t.dirs {
		if err := disk.Mkdir(ctx, dir); err != nil {
			return err
		}
	}
	names := slices.Sorted(maps.Keys(t.files))
	return inParallel(ctx, parallelWrites, len(names), func(ctx context.Context, i int) error {
		name, file := names[i], t.files[names[i]]
		if err := disk.Create(ctx, name, file.Size(), file.writer(ctx)); err != nil || !t.executables[name] {
			return err
		}
		info, err := os.Stat(filepath.Join(root, name))
		if err != nil {
			return err
		}
		return os.Chmod(filepath.Join(root, name), info.Mode()|info.Mode()&0o444>>2) // whoever may read may run
	})
}

// A placement is a hidden folder on its way to becoming target. It lies beside
// target, to be renamed in one step. A mount point or working directory cannot be
// replaced, so there it lies inside, and its entries move up one by one.
type placement struct {
	target, stage string
	existed       bool
	moved         []string
}

func newPlacement(ctx context.Context, target string) (*placement, error) {
	target, err := filepath.Abs(target)
	if err != nil {
		return nil, err
	}
	if resolved, err := filepath.EvalSymlinks(target); err == nil {
		target = resolved
	}
	entries, err := os.ReadDir(target)
	if ignoreMissing(err) != nil {
		return nil, err
	}
	hidden := restorePrefix + uuid.NewString()
	p := &placement{target: target, stage: filepath.Join(filepath.Dir(target), hidden), existed: err == nil}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), restorePrefix) {
			return nil, fmt.Errorf("%s is not empty; restore into a new or empty folder", target)
		}
	}
	if !p.existed {
		return p, fs.Local(p.stage).Mkdir(ctx, ".")
	}
	info, err := os.Stat(target)
	if err != nil {
		return nil, err
	}
	inside := filepath.Join(target, hidden)
	if err := os.Mkdir(inside, 0o777); err != nil {
		return nil, err
	}
	// Moving the stage out fails across any kind of mount.
	if working, err := os.Stat("."); err == nil && !os.SameFile(info, working) && len(entries) == 0 && os.Rename(inside, p.stage) == nil {
		return p, os.Chmod(p.stage, info.Mode())
	}
	p.stage = inside
	return p, nil
}

func (p *placement) move(ctx context.Context) error {
	parent, hidden := fs.Local(filepath.Dir(p.stage)), filepath.Base(p.stage)
	if parent.String() != p.target {
		err := parent.Rename(ctx, hidden, filepath.Base(p.target))
		if err == nil {
			p.moved = []string{"."}
		}
		return err
	}
	entries, err := parent.List(ctx, hidden)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := parent.Rename(ctx, path.Join(hidden, entry.Name), entry.Name); err != nil {
			return err
		}
		p.moved = append(p.moved, entry.Name)
	}
	return os.Remove(p.stage)
}

// undo leaves target as it was found, as far as the disk allows.
func (p *placement) undo() {
	_ = os.RemoveAll(p.stage)
	for _, name := range p.moved {
		_ = os.RemoveAll(filepath.Join(p.target, name))
	}
	if p.existed {
		_ = os.MkdirAll(p.target, 0o777)
	}
}

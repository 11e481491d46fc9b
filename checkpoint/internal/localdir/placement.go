package localdir

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

const restorePrefix = ".ckpt-restore-"

// A Placement is a hidden folder on its way to becoming target. It lies beside
// target, to be renamed in one step. A mount point or working directory cannot be
// replaced, so there it lies inside, and its entries move up one by one.
type Placement struct {
	target, stage string
	existed       bool
	moved         []string
}

func newPlacement(ctx context.Context, target string) (*Placement, error) {
	target, err := filepath.Abs(target)
	if err != nil {
		return nil, err
	}
	if resolved, err := filepath.EvalSymlinks(target); err == nil {
		target = resolved
	}
	entries, err := os.ReadDir(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	hidden := restorePrefix + uuid.NewString()
	p := &Placement{target: target, stage: filepath.Join(filepath.Dir(target), hidden), existed: err == nil}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), restorePrefix) {
			return nil, fmt.Errorf("%s is not empty; restore into a new or empty folder", target)
		}
	}
	if !p.existed {
		return p, fs.Local(p.stage).Mkdir(ctx, ".")
	}
	return p, p.stageForExistingTarget(hidden, len(entries) == 0)
}

func (p *Placement) stageForExistingTarget(hidden string, isEmpty bool) error {
	info, err := os.Stat(p.target)
	if err != nil {
		return err
	}
	inside := filepath.Join(p.target, hidden)
	if err := os.Mkdir(inside, 0o777); err != nil {
		return err
	}
	working, err := os.Stat(".")
	if isEmpty && err == nil && !os.SameFile(info, working) {
		// Moving the stage out fails across any kind of mount.
		if err := os.Rename(inside, p.stage); err == nil {
			return os.Chmod(p.stage, info.Mode())
		}
	}
	p.stage = inside
	return nil
}

// Move makes the staged files appear under the target.
func (p *Placement) Move(ctx context.Context) error {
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

// Undo leaves target as it was found, as far as the disk allows.
func (p *Placement) Undo() {
	_ = os.RemoveAll(p.stage)
	for _, name := range p.moved {
		_ = os.RemoveAll(filepath.Join(p.target, name))
	}
	if p.existed {
		_ = os.MkdirAll(p.target, 0o777)
	}
}

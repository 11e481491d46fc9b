package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
)

const (
	// DirPart is the name under which the ckpt command commits a Dir.
	DirPart = "files"

	dirKind = "directory"
)

// A Dir is a local folder as a part: its files byte for byte, its empty folders and
// which files are executable. Symbolic links are followed; a broken or circular
// one, a socket or a device fails the save by name.
//
// A Dir cannot be frozen. If a file changes before it has been written out, the
// save fails.
//
// A load needs Path to be missing or empty, and fills it all at once.
type Dir struct {
	Path string
	// Merge loads the files of all ranks into the one folder, instead of this
	// rank's. Files that several ranks saved must be identical.
	Merge bool
}

type dirMeta struct {
	EmptyDirs   []escapedName `json:"empty_dirs,omitempty"`
	Executables []escapedName `json:"executables,omitempty"`
}

// Capture implements [Snapshotter].
func (d Dir) Capture(ctx context.Context, _ CaptureRequest) (*Snapshot, error) {
	top, err := os.Stat(d.Path)
	if err != nil {
		return nil, err
	}
	if !top.IsDir() {
		return nil, fmt.Errorf("%s is not a folder", d.Path)
	}
	scan := dirScan{root: d.Path}
	if err := scan.visit(ctx, ".", []os.FileInfo{top}); err != nil {
		return nil, err
	}
	meta, err := json.Marshal(scan.meta)
	return &Snapshot{Kind: dirKind, Meta: meta, Files: scan.files}, err
}

type dirScan struct {
	root  string
	files []File
	meta  dirMeta
}

func (s *dirScan) visit(ctx context.Context, dir string, parents []os.FileInfo) error {
	entries, err := os.ReadDir(filepath.Join(s.root, dir))
	if err = errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	if len(entries) == 0 && dir != "." {
		s.meta.EmptyDirs = append(s.meta.EmptyDirs, escapedName(dir))
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		local := filepath.Join(s.root, name)
		info, err := os.Stat(local)
		switch {
		case err != nil && entry.Type() == os.ModeSymlink:
			return fmt.Errorf("cannot follow a symbolic link: %w", err)
		case err != nil:
			return err
		case info.Mode().IsRegular():
			s.files = append(s.files, File{name, info.Size(), func(_ context.Context, w io.Writer) error {
				return copyUnchanged(w, local, info)
			}})
			if info.Mode()&0o100 != 0 {
				s.meta.Executables = append(s.meta.Executables, escapedName(name))
			}
		case !info.IsDir():
			return fmt.Errorf("%s is neither a file nor a folder", local)
		case slices.ContainsFunc(parents, func(parent os.FileInfo) bool { return os.SameFile(parent, info) }):
			return fmt.Errorf("%s links to a folder that contains it", local)
		default:
			if err := s.visit(ctx, name, append(parents, info)); err != nil {
				return err
			}
		}
	}
	return nil
}

func copyUnchanged(w io.Writer, name string, captured os.FileInfo) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := mem.Pump(w, file); err != nil {
		return err
	}
	now, err := file.Stat()
	if err == nil && (!os.SameFile(now, captured) || now.Size() != captured.Size() || !now.ModTime().Equal(captured.ModTime())) {
		return fmt.Errorf("%s changed while it was being saved", name)
	}
	return err
}

// Restore implements [Snapshotter].
func (d Dir) Restore(ctx context.Context, src *Source) (*Staged, error) {
	shares := src.Shares
	if !d.Merge && len(shares) > 1 {
		share := src.shareOf(src.Rank)
		if share == nil || len(shares) != src.WorldSize {
			return nil, incompatiblef("%d ranks saved folders and %d load them; merge them instead", len(shares), src.WorldSize)
		}
		shares = []*Share{share}
	}
	t := newTree()
	for _, share := range shares {
		if share.Kind != dirKind {
			return nil, incompatiblef("it holds %q, not a folder", share.Kind)
		}
		if err := t.add(".", share); err != nil {
			return nil, err
		}
	}
	return t.stage(ctx, d.Path)
}

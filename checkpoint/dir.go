package checkpoint

import (
	"context"
	"encoding/json"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/localdir"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// DirPart is the name under which the ckpt command commits a Dir.
const DirPart = "files"

// A Dir is a local folder as a part: its files byte for byte, its empty folders and
// which files are executable. Symbolic links are followed; a broken or circular
// one, a socket or a device fails the save by name.
//
// A Dir cannot be frozen. If a file changes before it has been written out, the
// save fails. A save of folders in which no rank has a file prunes nothing.
//
// A load needs Path to be missing or empty, and fills it all at once.
type Dir struct {
	Path string
	// Merge loads the files of all ranks into the one folder, instead of this
	// rank's. Files that several ranks saved must be identical.
	Merge bool
}

// Capture implements [Snapshotter].
func (d Dir) Capture(ctx context.Context, _ CaptureRequest) (*Snapshot, error) {
	listing, err := localdir.Scan(ctx, d.Path)
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{Kind: format.DirKind}
	for _, file := range listing.Files {
		snapshot.Files = append(snapshot.Files, File{Name: file.Name, SizeHint: file.Size(), Write: file.CopyTo})
	}
	snapshot.Meta, err = json.Marshal(listing.Meta)
	return snapshot, err
}

// Restore implements [Snapshotter].
func (d Dir) Restore(ctx context.Context, src *Source) (*Staged, error) {
	shares := src.Shares
	if !d.Merge && len(shares) > 1 {
		share := src.shareOf(src.Rank)
		if share == nil || len(shares) != src.WorldSize {
			return nil, incompatible.Errorf("%d ranks saved folders and %d load them; merge them instead", len(shares), src.WorldSize)
		}
		shares = []*Share{share}
	}
	tree := localdir.NewTree()
	for _, share := range shares {
		if share.Kind != format.DirKind {
			return nil, incompatible.Errorf("it holds %q, not a folder", share.Kind)
		}
		if err := addToTree(tree, ".", share); err != nil {
			return nil, err
		}
	}
	return stageTree(ctx, tree, d.Path)
}

// checkLoadable refuses parts that no checkpoint could be loaded into.
func (s Store) checkLoadable(parts []Part) error {
	for _, part := range parts {
		var err error
		switch dir := part.State.(type) {
		case Dir:
			err = localdir.CheckOutsideRoot(dir.Path, s.FS.String())
		case *Dir:
			err = localdir.CheckOutsideRoot(dir.Path, s.FS.String())
		}
		if err != nil {
			return err
		}
	}
	return checkParts(parts)
}

func addToTree(tree *localdir.Tree, dir string, share *Share) error {
	err := tree.AddFiles(dir, share.chunkFiles())
	if err != nil || share.Kind != format.DirKind || share.Meta == nil {
		return err
	}
	return tree.AddMeta(dir, share.Meta)
}

func stageTree(ctx context.Context, tree *localdir.Tree, target string) (*Staged, error) {
	placement, err := tree.Stage(ctx, target)
	if err != nil {
		return nil, err
	}
	return &Staged{Overwrite: placement.Move, Discard: placement.Undo}, nil
}

package collective

import (
	"context"
	"path"
	"slices"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// A Store is the Transport of ranks that have no link but their root. A message is a
// folder with one record.
type Store struct{ Tree atomicfs.Tree }

// Publish implements [Transport].
func (s Store) Publish(ctx context.Context, name string, message any) error {
	return s.Tree.PublishRecord(ctx, path.Join(path.Dir(name), "stage-"+uuid.NewString()), name, message, nil)
}

// Read implements [Transport].
func (s Store) Read(ctx context.Context, name string, message any) error {
	return s.Tree.ReadRecord(ctx, name, message)
}

// MayExist looks in a listing on a mount, because NFS remembers a failed lookup for 30 seconds.
func (s Store) MayExist(ctx context.Context, name string) (bool, error) {
	if !s.Tree.HasRename() {
		return true, nil
	}
	names, err := s.List(ctx, path.Dir(name))
	return slices.Contains(names, path.Base(name)), err
}

// List implements [Transport]. The folder may be yet to appear, so a mount's empty listing is not believed at once.
func (s Store) List(ctx context.Context, folder string) ([]string, error) {
	names, err := s.listOnce(ctx, folder)
	if len(names) > 0 || err != nil || !s.Tree.HasRename() || folder == "." {
		return names, err
	}
	if mayExist, err := s.MayExist(ctx, folder); !mayExist {
		return nil, err
	}
	return s.listOnce(ctx, folder)
}

func (s Store) listOnce(ctx context.Context, folder string) ([]string, error) {
	dirs, files, err := fs.ListNames(ctx, s.Tree.FS, folder)
	return append(dirs, files...), err
}

// Remove implements [Transport].
func (s Store) Remove(ctx context.Context, folder string) error { return s.Tree.FS.Remove(ctx, folder) }

// An Opening is rank 0's first decision in a launch that becomes the root's writer.
type Opening struct {
	Owner ledger.Owner `json:"owner"`
	// Root is the root's identity.
	Root string `json:"root"`
	// Lost describes the saves of earlier writers that cannot be recovered.
	Lost []string `json:"value"`
}

// AsWriter returns the Group once it has opened the root as owner. Its lanes then give up
// their waits if it is fenced, and the next writer sweeps their messages.
func (g Group) AsWriter(root ledger.Ledger, owner ledger.Owner) Group {
	g.job = path.Join(format.RoundsDir, format.Number(owner.Opened)+"."+owner.Writer)
	g.isFenced = func(ctx context.Context) bool { return root.IsFenced(ctx, owner) }
	g.links = new(atomic.Pointer[direct])
	return g
}

// Package roots finds the roots at and below a folder.
package roots

import (
	"cmp"
	"context"
	"path"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

const (
	parallelFolders = 64
	// maxDepth ends a search that would otherwise walk a whole dataset.
	maxDepth = 8
)

// Describe returns, in no order, what describe makes of each root, and of each folder below the top that
// cannot be listed. It runs in parallel, gives read-only views, and does not look inside a root for others.
func Describe[T any](ctx context.Context, top fs.FS, describe func(ctx context.Context, root fs.FS, unlisted error) T) ([]T, error) {
	var adding sync.Mutex
	found, level := []T{}, []string{"."}
	for depth := 0; depth <= maxDepth && len(level) > 0; depth++ {
		var nextLevel []string
		err := parallel.Each(ctx, parallelFolders, len(level), func(ctx context.Context, i int) error {
			names, _, err := fs.ListNames(ctx, top, level[i])
			if err != nil && depth == 0 {
				return err
			}
			var described []T
			if err != nil || slices.ContainsFunc(names, format.IsReserved) {
				described, names = []T{describe(ctx, subfolderOf(top, level[i]), err)}, nil
			}
			adding.Lock()
			defer adding.Unlock()
			found = append(found, described...)
			for _, name := range names {
				nextLevel = append(nextLevel, path.Join(level[i], name))
			}
			return nil
		})
		if err != nil || ctx.Err() != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
		level = nextLevel
	}
	return found, nil
}

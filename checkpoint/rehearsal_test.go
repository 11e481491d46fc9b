package checkpoint_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func errorOf[T any](_ T, err error) error { return err }

func TestRehearsalChangesOnlyScratchRoots(t *testing.T) {
	ctx, scratch := t.Context(), t.TempDir()
	source := checkpoint.Store{FS: memfs.NewDisk()}
	mustOpen(t, source.FS, checkpoint.Options{}).mustSave(t, 9)
	writes := map[string]func(checkpoint.Store) error{
		"open":      func(s checkpoint.Store) error { return errorOf(openTrainer(ctx, s.FS, checkpoint.Options{})) },
		"pin":       func(s checkpoint.Store) error { return s.Pin(ctx, 1) },
		"unpin":     func(s checkpoint.Store) error { return s.Unpin(ctx, 2) },
		"rm":        func(s checkpoint.Store) error { return remove(t, s.FS, 1) },
		"rm newest": func(s checkpoint.Store) error { return remove(t, s.FS, 3) },
		"cp":        func(s checkpoint.Store) error { return errorOf(source.CopyTo(ctx, s.FS, 1)) },
		"rollback":  func(s checkpoint.Store) error { return errorOf(s.Rollback(ctx, 1, checkpoint.RollbackOptions{})) },
		"annotate": func(s checkpoint.Store) error {
			return errorOf(s.Annotate(ctx, 1, trainstatus.Metrics{"loss": 0}, nil))
		},
		"prune": func(s checkpoint.Store) error {
			return errorOf(s.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{}))
		},
	}
	for name, write := range writes {
		t.Run(name, func(t *testing.T) {
			rehearsed := respell(memfs.NewBucket(), scratch+"/0")
			realRoots := []fs.FS{memfs.NewDisk(), memfs.NewBucket(), respell(memfs.NewBucket(), scratch+"-beside/0")}
			for _, root := range append(realRoots, rehearsed) {
				mustOpen(t, root, checkpoint.Options{}).mustSave(t, 1, 2, 3)
				require.NoError(t, checkpoint.Store{FS: root}.Pin(ctx, 2))
			}
			t.Setenv("CKPT_REHEARSAL", scratch)
			for _, root := range realRoots {
				before := allFiles(t, root, ".")
				require.ErrorContains(t, write(checkpoint.Store{FS: root}), "a rehearsal writes to no real root")
				require.Equal(t, before, allFiles(t, root, "."))
				require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, root))
			}
			require.NoError(t, write(checkpoint.Store{FS: rehearsed}))
		})
	}
}

func TestRehearsalFindsDamageInARealRootAndMarksNone(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1)
	rewrite(t, disk, "ckpt-00000001/counter/amount", flip)
	before := allFiles(t, disk, ".")
	t.Setenv("CKPT_REHEARSAL", t.TempDir())
	damage, err := checkpoint.Store{FS: disk}.Verify(t.Context(), 1)
	require.NoError(t, err)
	require.NotEmpty(t, damage)
	require.Equal(t, before, allFiles(t, disk, "."))
}

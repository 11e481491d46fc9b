package checkpoint_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestForkKnowsItsOriginAndIsNotBuriedUnasked(t *testing.T) {
	var log logbook
	from, to := fs.Local(t.TempDir()), fs.Local(t.TempDir())
	source := checkpoint.Store{FS: from, Logger: log.logger()}
	mustCopy := func(number int64) {
		_, err := source.CopyTo(t.Context(), to, number)
		require.NoError(t, err)
	}
	mustOpen(t, from, checkpoint.Options{}).mustSave(t, 10, 20, 30)
	require.NoError(t, score(t, from, 1, 0.5))
	mustCopy(1)
	fork, err := checkpoint.Store{FS: to}.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.Equal(t, checkpoint.Origin{Root: from.String(), Number: 1}, fork.Info.Origin)
	require.Contains(t, fork.Info.Status.Metrics, "loss")
	mustCopy(2)
	require.Empty(t, log.take(), "it has only followed its source")

	job := mustOpen(t, to, checkpoint.Options{})
	job.mustSave(t, 25)
	_, err = source.CopyTo(t.Context(), to)
	require.ErrorContains(t, err, "would bury checkpoint 3 of step 25")
	own := job.mustSave(t, 26)
	job.mustSave(t, 27)
	rewrite(t, to, "ckpt-00000005/manifest.json", flip)
	_, err = source.CopyTo(t.Context(), to)
	require.ErrorContains(t, err, "would bury checkpoint 4 of step 26")

	mustCopy(3)
	require.Contains(t, log.take(), "ckpt rollback DST 4")
	mustRollBack(t, to, own.Number)
	require.EqualValues(t, 26, loadStep(t, to))
}

func TestCopyOfARolledBackRootResumesAlike(t *testing.T) {
	var log logbook
	from, to, mirror := fs.Local(t.TempDir()), fs.Local(t.TempDir()), fs.Local(t.TempDir())
	source := checkpoint.Store{FS: from, Logger: log.logger()}
	mustOpen(t, from, checkpoint.Options{Deltas: true}).mustSave(t, 10, 20, 30)
	_, err := source.CopyTo(t.Context(), mirror)
	require.NoError(t, err)
	mustRollBack(t, from, 2)

	_, err = source.CopyTo(t.Context(), to)
	require.NoError(t, err)
	require.Equal(t, []int64{10, 20}, loadableSteps(t, to))
	require.Empty(t, log.take())

	_, err = source.CopyTo(t.Context(), mirror)
	require.NoError(t, err)
	require.Contains(t, log.take(), "ckpt rollback DST 2")
}

func TestCopyBuriesNoSaveThatTheStoreLacks(t *testing.T) {
	for name, options := range map[string]checkpoint.Options{"cache": {CacheDir: t.TempDir()}, "memory": {MemoryDir: testenv.MemoryDir(t)}} {
		t.Run(name, func(t *testing.T) {
			var log logbook
			source, to := checkpoint.Store{FS: memfs.NewDisk(), Logger: log.logger()}, memfs.NewBucket()
			mustOpen(t, source.FS, checkpoint.Options{}).mustSave(t, 10)
			mustOpen(t, to, options) // which has not closed

			_, err := source.CopyTo(t.Context(), to)
			require.ErrorContains(t, err, "would bury the saves")
			_, err = source.CopyTo(t.Context(), to, 1)
			require.NoError(t, err)
			if options.CacheDir != "" {
				require.Contains(t, log.take(), "never reached the destination")
			}
		})
	}
}

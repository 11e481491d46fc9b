package client_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestEveryExportedVersionIsWhole(t *testing.T) {
	opts := counters(ps.Async, 1)
	opts.Sparse["other"] = ps.SparseConfig{}
	opts.Exports = fs.Local(t.TempDir())
	job := jobtest.Start(t, 2, opts)
	c := job.Dial(0)
	export := func(kind ps.ExportKind, tables ...string) map[string]string {
		number, err := c.Export(t.Context(), kind, tables...)
		require.NoError(t, err)
		saved, err := checkpoint.Store{FS: opts.Exports}.Inspect(t.Context(), number)
		require.NoError(t, err)
		version := map[string]string{}
		for _, name := range saved.Parts() {
			stored, err := ps.OpenStored(saved.Source(name))
			require.NoError(t, err)
			version[name] = fmt.Sprint(stored.Export, " ", stored.Rows)
		}
		return version
	}
	require.NoError(t, sparseOf(t, c).Push(t.Context(), []uint64{1, 2, 3}, filled(18, 1)))
	require.Equal(t, map[string]string{"sparse": "base 3"}, export(ps.DeltaExport, "sparse"))
	require.NoError(t, sparseOf(t, c).Push(t.Context(), []uint64{3, 4}, filled(12, 1)))
	require.Equal(t, map[string]string{"sparse": "delta 4", "other": "base 0"}, export(ps.DeltaExport, "other"))
	require.Equal(t, map[string]string{"sparse": "delta 4", "other": "delta 0", "dense": fmt.Sprint(" ", denseSize)}, export(ps.DeltaExport))

	jobtest.Load(t, c) // back to the start
	require.Equal(t, "base 0", export(ps.DeltaExport, "dense")["sparse"])

	_, err := c.Export(t.Context(), ps.BaseExport, "sparse", "typo")
	require.ErrorIs(t, err, client.ErrRefused)
}

func TestServersResumeFromARollback(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 1))
	c := job.Dial(0)
	for step := range int64(2) {
		require.NoError(t, count(t, c))
		_, err := c.Save(t.Context(), trainstatus.Status{Step: step + 1})
		require.NoError(t, err)
	}
	jobtest.Load(t, c) // so that the servers hold checkpoint 2 unchanged
	_, err := checkpoint.Store{FS: job.Root}.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
	require.NoError(t, err)
	require.EqualValues(t, 1, jobtest.Load(t, c)[0].Status.Step)
}

func TestATableThatARollbackTookFromTheExportsComesBackWhole(t *testing.T) {
	opts := counters(ps.Async, 1)
	opts.Exports = fs.Local(t.TempDir())
	c, exports := jobtest.Start(t, 1, opts).Dial(0), checkpoint.Store{FS: opts.Exports}
	require.NoError(t, sparseOf(t, c).Push(t.Context(), []uint64{1, 2, 3}, filled(18, 1)))
	for _, table := range []string{"dense", "sparse"} {
		_, err := c.Export(t.Context(), ps.BaseExport, table)
		require.NoError(t, err)
	}
	_, err := exports.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
	require.NoError(t, err)

	number, err := c.Export(t.Context(), ps.DeltaExport)
	require.NoError(t, err)
	saved, err := exports.Inspect(t.Context(), number)
	require.NoError(t, err)
	stored, err := ps.OpenStored(saved.Source("sparse"))
	require.NoError(t, err)
	require.EqualValues(t, 3, stored.Rows)
}

func TestAnExportBuildsOnNoDamagedManifestOrEmptiedRoot(t *testing.T) {
	for _, damage := range []func(dir string) error{
		func(dir string) error {
			return os.WriteFile(filepath.Join(dir, "ckpt-00000001", "manifest.json"), []byte("{"), 0o666)
		},
		os.RemoveAll,
	} {
		dir, opts := t.TempDir(), counters(ps.Async, 1)
		opts.Exports = fs.Local(dir)
		c := jobtest.Start(t, 2, opts).Dial(0)
		require.NoError(t, sparseOf(t, c).Push(t.Context(), []uint64{1, 2, 3}, filled(18, 1)))
		_, err := c.Export(t.Context(), ps.BaseExport)
		require.NoError(t, errors.Join(err, damage(dir)))

		number, err := c.Export(t.Context(), ps.DeltaExport)
		require.NoError(t, err)
		saved, err := checkpoint.Store{FS: opts.Exports}.Inspect(t.Context(), number)
		require.NoError(t, err)
		stored, err := ps.OpenStored(saved.Source("sparse"))
		require.NoError(t, err)
		require.EqualValues(t, 3, stored.Rows)
	}
}

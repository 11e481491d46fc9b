package server

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
)

type namedFS struct {
	fs.FS
	name string
}

func (n namedFS) String() string { return n.name }

func TestExportsMustNotOverlapTheRoot(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.Mkdir("runs", 0o777))
	require.NoError(t, os.Symlink("runs", "link"))
	absolute, err := filepath.Abs("runs/ctr")
	require.NoError(t, err)
	bucket := memfs.NewBucket()
	remote := func(name string) fs.FS { return namedFS{bucket, name} }
	for _, test := range []struct {
		root, exports fs.FS
		overlaps      bool
	}{
		{fs.Local("runs/ctr"), fs.Local(absolute), true},
		{fs.Local("runs/ctr"), fs.Local("link/ctr/exports"), true},
		{fs.Local("runs/ctr"), fs.Local("./runs/"), true},
		{fs.Local("runs/ctr"), fs.Local("runs/ctr-exports"), false},
		{remote("s3://b/ctr"), remote("s3://b/ctr/x/"), true},
		{remote("s3://b/ctr"), remote("s3://b/ctr2"), false},
		{remote("s3://b/ctr"), remote("gs://b/ctr"), false},
		{bucket, bucket, true},
		{bucket, memfs.NewBucket(), false},
	} {
		s, err := Open(t.Context(), test.root, Options{Sparse: map[string]ps.SparseConfig{"users": {}}, Exports: test.exports})
		if test.overlaps {
			require.ErrorContains(t, err, "overlaps", test.exports)
		} else {
			require.NoError(t, err)
			require.NoError(t, s.Close())
		}
	}
}

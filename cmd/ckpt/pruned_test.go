package main

import (
	"context"
	"io"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// runOn runs a command line in this process, with fsys as the store named "root".
func runOn(ctx context.Context, fsys fs.FS, line string) (code int, stdout string) {
	var out strings.Builder
	a := &app{stdout: &out, stderr: io.Discard, openFS: func(ctx context.Context, root string) (fs.FS, func() error, error) {
		if root != "root" {
			return fsurl.Open(ctx, root)
		}
		return fsys, func() error { return nil }, nil
	}}
	return a.execute(ctx, strings.Fields(line)), out.String()
}

func saveModel(t *testing.T, fsys fs.FS, step int64, keep int) {
	scope := new(tensor.Scope)
	require.NoError(t, scope.Add("w", tensor.Of([]int64{step}, 1)))
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1}, ps.Place{})
	require.NoError(t, err)
	require.NoError(t, table.Push(0, []uint64{7}, []float32{1, 1, 0, 1, 1}))
	_, err = saveOnce(t.Context(), checkpoint.Store{FS: fsys}, checkpoint.Options{Keep: checkpoint.Policy{Last: keep}}, trainstatus.Status{Step: step},
		checkpoint.Part{Name: "model", State: scope}, checkpoint.Part{Name: "users", State: table})
	require.NoError(t, err)
}

func TestPrunedMeanwhileIsNotDamage(t *testing.T) {
	for _, test := range []struct {
		line string
		// keep is how many of checkpoints 1 to 3 are left once the command has begun to read.
		keep, code int
		stdout     string
	}{
		{"export root OUT", 1, 0, `^exported .* checkpoint 3 .*\n$`},
		{"export root OUT --number 2", 1, exitNoCheckpoint, `^$`},
		{"show root", 1, 0, `^checkpoint +3\n`},
		{"show root 2", 1, exitNoCheckpoint, `^$`},
		{"lookup root 7 --json", 1, 0, `"number": 3`},
		{"lookup root 7 --number 2", 1, exitNoCheckpoint, `^$`},
		{"diff root 1 2", 2, exitNoCheckpoint, `^$`},
		{"diff root 2 1", 2, exitNoCheckpoint, `^$`},
		{"verify root", 1, 0, `^3 +ok\n$`},
		{"verify root", 2, 0, `^2 +ok\n$`},
		{"verify root 2", 1, exitNoCheckpoint, `^$`},
		{"restore root OUT", 1, 0, `checkpoint 3 `},
		{"cp root OUT", 1, 0, `^FROM.*\n3 .*\n$`},
	} {
		for _, fsys := range []fs.FS{memfs.NewDisk(), memfs.NewBucket()} {
			saveModel(t, fsys, 1, 0)
			saveModel(t, fsys, 2, 0)
			prune := sync.OnceFunc(func() { saveModel(t, fsys, 3, test.keep) })
			watched := fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
				if call.Op == "Open" && (strings.Contains(call.Name, "/model/") || strings.Contains(call.Name, "/users/")) {
					prune()
				}
				return nil
			})
			code, stdout := runOn(t.Context(), watched, strings.Replace(test.line, "OUT", filepath.Join(t.TempDir(), "out"), 1))
			require.Equal(t, test.code, code, test.line)
			require.Regexp(t, test.stdout, stdout, test.line)
		}
	}
}

func TestShowDescribesADamagedCheckpoint(t *testing.T) {
	disk := memfs.NewDisk()
	saveModel(t, disk, 1, 0)
	require.NoError(t, disk.Remove(t.Context(), "ckpt-00000001/model"))
	code, stdout := runOn(t.Context(), disk, "show root")
	require.Equal(t, exitDamage, code)
	require.Contains(t, stdout, "is missing")
}

package compat

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/dataset"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
)

var goldenDay = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)

// A goldenJob admits keys, ends a day, exports, and saves a feed as its trainer's own state.
type goldenJob struct {
	client *client.Client
	table  *client.Sparse
	feed   *dataset.Feed
	stop   func()
}

func startGoldenJob(t *testing.T, dir string) goldenJob {
	ctx, data := t.Context(), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(data, "clicks"), []byte("user:1\nuser:2\nuser:3\nuser:4\nuser:5\nuser:6\n"), 0o666))
	feed, err := dataset.New(fs.Local(data), [][]string{{"clicks"}}, dataset.Options{Sparse: []string{"user"}, BatchSize: 2, Seed: 7})
	require.NoError(t, err)
	s, err := server.Open(ctx, fs.Local(filepath.Join(dir, "job")), server.Options{
		Sparse:  map[string]ps.SparseConfig{"users": {Dim: 1, AdmitAfter: 2}},
		Exports: fs.Local(filepath.Join(dir, "exports")),
	})
	require.NoError(t, err)
	c, err := client.InProcess(ctx, s, client.Options{})
	require.NoError(t, err)
	require.NoError(t, c.Track(ctx, checkpoint.Part{Name: "feed", State: feed}))
	table, err := c.Sparse("users")
	require.NoError(t, err)
	_, err = c.Load(ctx)
	require.NoError(t, err)
	require.NoError(t, feed.BeginPass(ctx))
	return goldenJob{c, table, feed, func() {
		feed.Close()
		require.NoError(t, errors.Join(c.Close(), s.Close()))
	}}
}

// click pushes that many shows of a key, each with a click.
func (j goldenJob) click(t *testing.T, key uint64, shows float32) {
	require.NoError(t, j.table.Push(t.Context(), []uint64{key}, []float32{0, shows, shows, 0, 0}))
}

func writeGoldenJob(t *testing.T, dir string) {
	ctx, j := t.Context(), startGoldenJob(t, dir)
	defer j.stop()
	_, _, err := j.table.EndDay(ctx, goldenDay)
	require.NoError(t, err)
	j.click(t, 10, 20)
	_, err = j.client.Export(ctx, ps.BaseExport)
	require.NoError(t, err)
	j.click(t, 11, 30)
	_, err = j.client.Export(ctx, ps.DeltaExport)
	require.NoError(t, err)
	j.click(t, 12, 1)
	j.feed.Next()
	_, err = j.client.Save(ctx, statusAt(1))
	require.NoError(t, err)
}

func TestGoldenJobGoesOn(t *testing.T) {
	dir := openArchive(t, "format2/job", func(root fs.FS) { writeGoldenJob(t, root.String()) }).String()
	ctx, j := t.Context(), startGoldenJob(t, dir)
	defer j.stop()

	// These pin the shuffle too: in another order, a resumed pass would repeat some examples.
	for _, want := range [][]uint64{{1, 5}, {6, 2}} {
		batch, _ := j.feed.Next()
		require.Equal(t, [][]uint64{want}, batch.Keys)
	}
	_, ended, err := j.table.EndDay(ctx, goldenDay)
	require.NoError(t, err)
	require.False(t, ended)

	keys, values := []uint64{10, 11, 12}, make([]float32, 12)
	shows := func() []float32 { return []float32{values[0], values[4], values[8]} }
	j.click(t, 12, 1) // its second show, which admits it
	require.NoError(t, j.table.Pull(ctx, keys, values))
	require.Equal(t, []float32{20, 30, 1}, shows())

	follower, err := ps.Follow(ctx, fs.Local(filepath.Join(dir, "exports")), ps.FollowerOptions{})
	require.NoError(t, err)
	defer follower.Close()
	require.NoError(t, follower.Read(func(v *ps.Version) error { return v.PullSparse("users", keys, values) }))
	require.Equal(t, []float32{20, 30, 0}, shows())
}

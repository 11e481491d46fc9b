package server_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestIdleServersLoadARootThatWasReplaced(t *testing.T) {
	ctx, opts := t.Context(), server.Options{Dense: map[string]ps.DenseConfig{"w": {Size: 3}}}
	rootHolding := func(value float32) string {
		dir := t.TempDir()
		c := jobtest.StartOn(t, fs.Local(dir), 1, opts).Dial(0)
		dense, err := c.Dense("w")
		require.NoError(t, err)
		require.NoError(t, dense.Set(ctx, []float32{value, value, value}))
		_, err = c.Save(ctx, trainstatus.Status{Step: int64(value)})
		require.NoError(t, err)
		return dir
	}
	for _, restarted := range [][]int{nil, {0}, {1}} {
		dir := rootHolding(1)
		job := jobtest.StartOn(t, fs.Local(dir), 2, opts)
		require.NoError(t, os.RemoveAll(dir))
		require.NoError(t, os.Rename(rootHolding(2), dir))
		for _, index := range restarted {
			job.Crash(index)
			job.Restart(index)
		}

		c := job.Dial(0)
		require.EqualValues(t, 2, jobtest.Load(t, c)[0].Status.Step)
		dense, err := c.Dense("w")
		require.NoError(t, err)
		weights := make([]float32, 3)
		require.NoError(t, dense.Pull(ctx, weights))
		require.Equal(t, []float32{2, 2, 2}, weights, "servers %v have restarted", restarted)
	}
}

package client_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestFullServersStayUpAndSaySo(t *testing.T) {
	ctx, config := t.Context(), ps.SparseConfig{Dim: 2, Mode: ps.Geo, Memory: 100 * 32}
	c := jobtest.Start(t, 2, server.Options{Sparse: map[string]ps.SparseConfig{"sparse": config}}).Dial(0)
	jobtest.Load(t, c)
	table := sparseOf(t, c)
	push := func(keys []uint64) error { return table.Push(ctx, keys, filled(2*len(keys), 1)) }

	err := push(series(1000, uint64(0)))
	require.ErrorIs(t, err, ps.ErrFull)
	require.ErrorIs(t, err, client.ErrRefused)
	require.NoError(t, push(series(10, uint64(0))))
	stats, err := c.Stats(ctx)
	require.NoError(t, err)
	require.Equal(t, []int64{10, 2}, []int64{stats["sparse"].Rows, stats["sparse"].Refused})

	var lopsided []uint64
	for _, key := range series(1000, uint64(0)) {
		if key < 10 || ps.ServerOf(key, 2) == 0 {
			lopsided = append(lopsided, key)
		}
	}
	err = push(lopsided)
	require.ErrorIs(t, err, ps.ErrFull)
	require.NotErrorIs(t, err, client.ErrRefused, "one server has applied it")
	require.NotErrorIs(t, err, client.ErrInterrupted, "a trainer would try again for ever")
	_, err = c.Save(ctx, trainstatus.Status{})
	require.ErrorIs(t, err, client.ErrInterrupted)
}

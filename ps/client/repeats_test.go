package client_test

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
)

func TestARepeatedKeyPullsOneRowWhileOthersPush(t *testing.T) {
	job := jobtest.Start(t, 1, server.Options{Sparse: map[string]ps.SparseConfig{"sparse": {Dim: 1, Mode: ps.Geo}}})
	table := sparseOf(t, job.Dial(0))
	keys := append(series(20_000, uint64(0)), 0) // the two zeros go in different messages
	pushing, stop := context.WithCancel(t.Context())
	var pusher sync.WaitGroup
	defer pusher.Wait()
	defer stop()
	pusher.Go(func() {
		for pushing.Err() == nil {
			if err := table.Push(t.Context(), keys[:1], filled(1, 1)); err != nil {
				t.Error(err)
				return
			}
		}
	})
	values := make([]float32, len(keys))
	for range 200 {
		require.NoError(t, table.Pull(t.Context(), keys, values))
		require.Equal(t, values[0], values[len(keys)-1])
	}
}

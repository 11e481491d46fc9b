package server_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

// startReplicas serves the shares of root. The last one follows at the given interval.
func startReplicas(t *testing.T, root fs.FS, opts server.Options, lastInterval time.Duration) (addresses []string) {
	listeners := []net.Listener{jobtest.Listen(t, "127.0.0.1:0"), jobtest.Listen(t, "127.0.0.1:0")}
	for _, listener := range listeners {
		addresses = append(addresses, listener.Addr().String())
	}
	for i, interval := range []time.Duration{time.Millisecond, lastInterval} {
		follower, err := ps.Follow(t.Context(), root, ps.FollowerOptions{Place: ps.Place{Server: i, Servers: 2}, Interval: interval})
		require.NoError(t, err)
		opts.Servers, opts.Index = addresses, i
		replica, err := server.NewReplica(follower, opts)
		require.NoError(t, err)
		var serving sync.WaitGroup
		serving.Go(func() { assert.NoError(t, replica.Serve(t.Context(), listeners[i])) })
		t.Cleanup(follower.Close)
		t.Cleanup(serving.Wait)
	}
	return addresses
}

// A shownJob's rows and weights all equal the number of its checkpoint.
type shownJob struct {
	*jobtest.Job
	trainer *client.Client
}

var shownKeys = []uint64{1, 2, 3, 4, 5, 6, 7, 8}

func startShownJob(t *testing.T) shownJob {
	job := jobtest.Start(t, 3, server.Options{
		Sparse: map[string]ps.SparseConfig{"users": {Dim: 1}}, Dense: map[string]ps.DenseConfig{"layer": {Size: 4, Optimizer: ps.Sum}},
		Checkpoints: checkpoint.Options{Deltas: true, Keep: checkpoint.Policy{Last: 1}},
	})
	j := shownJob{job, job.Dial(0)}
	j.train(t)
	return j
}

func tablesOf(t *testing.T, c *client.Client) (*client.Sparse, *client.Dense) {
	users, sparseErr := c.Sparse("users")
	layer, denseErr := c.Dense("layer")
	require.NoError(t, errors.Join(sparseErr, denseErr))
	return users, layer
}

func (j shownJob) train(t *testing.T) {
	users, layer := tablesOf(t, j.trainer)
	require.NoError(t, users.Push(t.Context(), shownKeys, slices.Repeat([]float32{0, 1, 0, 0, 0}, len(shownKeys))))
	require.NoError(t, layer.Push(t.Context(), []float32{1, 1, 1, 1}))
	_, err := j.trainer.Save(t.Context(), trainstatus.Status{})
	require.NoError(t, err)
}

func dialReplicas(t *testing.T, addresses []string, opts client.Options) *client.Client {
	c, err := client.Dial(t.Context(), addresses, opts)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func TestAtOneVersionMayBeNested(t *testing.T) {
	j := startShownJob(t)
	c := dialReplicas(t, startReplicas(t, j.Root, server.Options{}, time.Millisecond), client.Options{})
	_, layer := tablesOf(t, c)
	first, second, probe := make([]float32, 4), make([]float32, 4), make([]float32, 4)
	advance := sync.OnceFunc(func() {
		j.train(t)
		require.Eventually(t, func() bool { return layer.Pull(t.Context(), probe) == nil && probe[0] == 2 }, time.Minute, time.Millisecond)
	})
	_, err := c.AtOneVersion(t.Context(), func(ctx context.Context) error {
		firstErr := layer.Pull(ctx, first)
		advance()
		_, secondErr := c.AtOneVersion(ctx, func(ctx context.Context) error { return layer.Pull(ctx, second) })
		return errors.Join(firstErr, secondErr)
	})
	require.NoError(t, err)
	require.Equal(t, second, first)
}

func TestPullsFromReplicasNeverMixVersions(t *testing.T) {
	j := startShownJob(t)
	c := dialReplicas(t, startReplicas(t, j.Root, server.Options{}, 30*time.Millisecond), client.Options{})
	users, layer := tablesOf(t, c)
	values, weights := make([]float32, 4*len(shownKeys)), make([]float32, 4)
	shows := func() []float32 {
		var distinct []float32
		for row := range slices.Chunk(values, 4) {
			distinct = append(distinct, row[0])
		}
		return slices.Compact(distinct)
	}
	for want := int64(2); want <= 8; want++ {
		j.train(t)
		for number := int64(0); number < want; {
			require.NoError(t, users.Pull(t.Context(), shownKeys, values))
			require.Len(t, shows(), 1)
			var err error
			number, err = c.AtOneVersion(t.Context(), func(ctx context.Context) error {
				return errors.Join(users.Pull(ctx, shownKeys, values), layer.Pull(ctx, weights))
			})
			require.NoError(t, err)
			require.Equal(t, slices.Repeat([]float32{float32(number)}, 5), append(shows(), weights...))
		}
	}
}

func TestReplicasRefuseChangesAndStrangersAndReportTheirLag(t *testing.T) {
	j := startShownJob(t)
	addresses := startReplicas(t, j.Root, server.Options{Token: "secret", StuckAfter: 200 * time.Millisecond}, time.Hour)
	_, err := client.Dial(t.Context(), addresses, client.Options{Token: "guess"})
	require.ErrorContains(t, err, "token is missing or wrong")

	c := dialReplicas(t, addresses, client.Options{Token: "secret", Timeout: 100 * time.Millisecond})
	users, _ := tablesOf(t, c)
	j.train(t)
	require.Eventually(t, func() bool {
		status, err := c.Status(t.Context())
		return err == nil && status.State == "following" && status.Checkpoint.Number == 2 && status.Lag > 200*time.Millisecond && len(status.Problems) == 1
	}, time.Minute, 10*time.Millisecond)
	require.ErrorContains(t, users.Pull(t.Context(), shownKeys, make([]float32, 4*len(shownKeys))), "not at the same version")

	require.ErrorContains(t, users.Clear(t.Context()), "read-only replica")
	_, err = c.Load(t.Context())
	require.ErrorIs(t, err, client.ErrRefused)
	j.train(t) // so nobody has fenced the job
}

package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
)

func loadInBackground(ctx context.Context, c *client.Client) func() error {
	return inBackground(func() error {
		_, err := c.Load(ctx)
		return err
	})
}

func TestALoadTimeoutBlamesOnlyTheAbsent(t *testing.T) {
	opts := counters(ps.Sync, 3)
	opts.Timeout = time.Second
	clients := dialAll(jobtest.Start(t, 1, opts), 2)
	first, second := loadInBackground(t.Context(), clients[0]), loadInBackground(t.Context(), clients[1])
	require.ErrorContains(t, first(), "waiting for trainers [2]")
	require.ErrorContains(t, second(), "waiting for trainers [2]")
}

func TestOfTwoTrainersWithOneRankOnlyOneLoads(t *testing.T) {
	job := jobtest.Start(t, 1, counters(ps.Async, 2))
	first := job.Dial(0)
	firstLoaded := loadInBackground(t.Context(), first)
	awaitWaitFor(t, first, 1)
	secondLoaded := loadInBackground(t.Context(), job.Dial(0))
	require.ErrorContains(t, firstLoaded(), "two clients are trainer 0")
	jobtest.Load(t, job.Dial(1))
	require.NoError(t, secondLoaded())
	require.Error(t, count(t, first))
}

func TestOfTwoTrainersWithOneRankOnlyOnePushes(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Sync, 1))
	first, second := job.Dial(0), job.Dial(0)
	require.NoError(t, count(t, first))
	require.ErrorContains(t, count(t, second), "two clients are trainer 0")
	require.NoError(t, first.Barrier(t.Context()))
	requireCounts(t, first, 1, 1)
}

func TestAFrozenServerIsReportedAndASlowCallIsNot(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, 1, counters(ps.Async, 2))
	proxy := faultproxy.NewTCP(t, job.Addresses[0], faultproxy.Link{})
	dial := func(address string, trainer int) *client.Client {
		c, err := client.Dial(t.Context(), []string{address}, client.Options{Trainer: trainer, Timeout: 3 * time.Second})
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
		return c
	}
	patient, cutOff := dial(job.Addresses[0], 0), dial(proxy.Addr(), 1)
	waited := inBackground(func() error { return patient.Barrier(t.Context()) })
	awaitWaitFor(t, cutOff, 1)

	proxy.SetSilent(true)
	_, err := cutOff.Stats(t.Context())
	require.EqualError(t, err, "server 0 is unreachable: no answer within 3s")
	require.NoError(t, job.Dial(1).Barrier(t.Context()))
	require.NoError(t, waited())
}

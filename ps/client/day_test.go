package client_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
)

var newYearsEve = time.Date(2026, 12, 31, 0, 0, 0, 0, time.UTC)

func halving(mode ps.Mode, trainers int) server.Options {
	opts := counters(mode, trainers)
	opts.Sparse["sparse"] = ps.SparseConfig{Dim: 2, Mode: mode, DecayRate: 0.5}
	return opts
}

// endDay has every client end the day, and returns how many of them did it.
func endDay(t *testing.T, clients []*client.Client, date time.Time) int32 {
	var times atomic.Int32
	require.NoError(t, jobtest.Together(clients, func(_ int, c *client.Client) error {
		_, ended, err := sparseOf(t, c).EndDay(t.Context(), date)
		if ended {
			times.Add(1)
		}
		return err
	}))
	return times.Load()
}

func TestADayEndsOnce(t *testing.T) {
	job := jobtest.Start(t, 2, halving(ps.Sync, 2))
	clients := dialAll(job, 2)
	countAndSave(t, clients, 1)
	require.EqualValues(t, 1, endDay(t, clients, newYearsEve))
	requireCounts(t, clients[0], 1, 1)
	require.NoError(t, job.Terminate(1)) // before the trainers save

	clients = dialAll(jobtest.StartOn(t, job.Root, 3, halving(ps.Sync, 2)), 2)
	require.EqualValues(t, 1, jobtest.Load(t, clients...)[0].Status.Step)
	require.Zero(t, endDay(t, clients, newYearsEve))
	requireCounts(t, clients[0], 1, 1)
	require.EqualValues(t, 1, endDay(t, clients, newYearsEve.AddDate(0, 0, 1)))
	requireCounts(t, clients[0], 1, 0.5)
}

func TestADayThatEndedOnSomeServersIsNotSaved(t *testing.T) {
	job := jobtest.Start(t, 2, halving(ps.Async, 1))
	link := faultproxy.NewTCP(t, job.Addresses[1], faultproxy.Link{})
	job.Dial(0) // server 0 is serving
	job.Crash(0)
	job.Addresses = []string{job.Addresses[0], link.Addr()}
	job.Restart(0)
	c := job.Dial(0)
	require.NoError(t, count(t, c))
	link.SetDown(true)
	_, _, err := sparseOf(t, c).EndDay(t.Context(), newYearsEve)
	require.ErrorIs(t, err, client.ErrInterrupted)
	link.SetDown(false)

	require.Eventually(t, func() bool { // once server 0 has connected again
		_, err := wire.NewLeaderClient(job.Server(0).Conn()).Drain(t.Context(), &wire.DrainRequest{})
		return err == nil || strings.Contains(err.Error(), "only some servers")
	}, time.Minute, 5*time.Millisecond)
	_, err = checkpoint.Store{FS: job.Root}.Inspect(t.Context(), checkpoint.Newest)
	require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
}

func TestDaysThatAreNoDatesAreRefused(t *testing.T) {
	table := sparseOf(t, jobtest.Start(t, 2, counters(ps.Async, 1)).Dial(0))
	for _, day := range []int{20261232, int(newYearsEve.Unix())} {
		require.ErrorIs(t, table.SetDay(t.Context(), day), client.ErrRefused)
	}
	_, _, err := table.EndDay(t.Context(), time.Time{})
	require.ErrorIs(t, err, client.ErrRefused)
}

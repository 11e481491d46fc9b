package client_test

import (
	"context"
	"errors"
	"math"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/trainstatus"
)

func at(step int64) trainstatus.Status { return trainstatus.Status{Step: step} }

func dialAll(job *jobtest.Job, trainers int) []*client.Client {
	var clients []*client.Client
	for trainer := range trainers {
		clients = append(clients, job.Dial(trainer))
	}
	return clients
}

func countAndSave(t *testing.T, clients []*client.Client, step int64) {
	require.NoError(t, jobtest.Together(clients, func(_ int, c *client.Client) error {
		err := count(t, c)
		if err == nil {
			_, err = c.Save(t.Context(), at(step))
		}
		return err
	}))
}

func TestSyncPushesWaitForTheBarrier(t *testing.T) {
	clients := dialAll(jobtest.Start(t, 2, counters(ps.Sync, 2)), 2)
	require.NoError(t, count(t, clients[0]))
	require.NoError(t, count(t, clients[1]))
	requireCounts(t, clients[0], 0, 0)
	require.NoError(t, jobtest.Together(clients, func(_ int, c *client.Client) error { return c.Barrier(t.Context()) }))
	requireCounts(t, clients[0], 1, 2) // dense gradients are averaged
}

func TestBarrierTimeoutNamesTheMissing(t *testing.T) {
	opts := counters(ps.Sync, 3)
	opts.Timeout = 200 * time.Millisecond
	c := jobtest.Start(t, 1, opts).Dial(1)
	err := c.Barrier(t.Context())
	require.ErrorIs(t, err, client.ErrInterrupted)
	require.ErrorContains(t, err, "trainers [0 2] did not reach the barrier within 200ms")
	_, err = c.Load(t.Context())
	require.ErrorContains(t, err, "waiting for trainers [0 2]")
	require.NotErrorIs(t, err, client.ErrInterrupted, "a retry loop must end")
}

func TestAFinishedTrainerIsNotWaitedFor(t *testing.T) {
	clients := dialAll(jobtest.Start(t, 2, counters(ps.Sync, 2)), 2)
	require.NoError(t, count(t, clients[1]))
	require.NoError(t, clients[1].Finish(t.Context(), at(1)))
	require.ErrorIs(t, clients[1].Barrier(t.Context()), client.ErrRefused)
	countAndSave(t, clients[:1], 5)

	loaded := jobtest.Load(t, clients...)
	require.Equal(t, []int64{5, 1}, []int64{loaded[0].Status.Step, loaded[1].Status.Step})
	requireCounts(t, clients[0], 1, 2)
}

func TestSaveLoadsOnOtherServersAndTrainers(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Sync, 2))
	clients := dialAll(job, 2)
	require.Equal(t, make([]client.Checkpoint, 2), jobtest.Load(t, clients...))
	statuses := []trainstatus.Status{
		{Step: 7, Position: 10, Metrics: trainstatus.Metrics{"loss": math.Inf(1)}},
		{Step: 7, Position: 20, RNG: []byte{1, 2}},
	}
	numbers := make([]int64, 2)
	require.NoError(t, jobtest.Together(clients, func(trainer int, c *client.Client) (err error) {
		if err = count(t, c); err == nil {
			numbers[trainer], err = c.Save(t.Context(), statuses[trainer])
		}
		return err
	}))
	infos, err := checkpoint.Store{FS: job.Root}.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 1, "two trainers and two servers make one checkpoint")
	require.Equal(t, []int64{infos[0].Number, infos[0].Number}, numbers)

	clients = dialAll(jobtest.StartOn(t, job.Root, 3, counters(ps.Sync, 3)), 3)
	for trainer, loaded := range jobtest.Load(t, clients...) {
		require.Equal(t, client.Checkpoint{Number: numbers[0], Status: statuses[trainer%2]}, loaded)
	}
	requireCounts(t, clients[2], 1, 2)
}

func TestLoadDropsWhatWasNotSaved(t *testing.T) {
	eachTransport(t, counters(ps.Async, 1), func(t *testing.T, c *client.Client) {
		require.NoError(t, count(t, c))
		require.Zero(t, jobtest.Load(t, c)[0])
		requireCounts(t, c, 0, 0)

		countAndSave(t, []*client.Client{c}, 1)
		first := jobtest.Load(t, c)[0]
		countAndSave(t, []*client.Client{c}, 2)
		require.NoError(t, count(t, c))
		require.EqualValues(t, 2, jobtest.Load(t, c)[0].Status.Step)
		requireCounts(t, c, 2, 2)

		_, err := c.LoadNumber(t.Context(), 99)
		require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
		require.ErrorIs(t, count(t, c), client.ErrInterrupted)
		loaded, err := c.LoadNumber(t.Context(), first.Number)
		require.NoError(t, err)
		require.Equal(t, first, loaded)
		requireCounts(t, c, 1, 1)
	})
}

func TestSaveAsyncHoldsTheStateAtTheCall(t *testing.T) {
	opts := counters(ps.Async, 1)
	opts.Checkpoints.Deltas = true
	eachTransport(t, opts, func(t *testing.T, c *client.Client) {
		var saves []*client.Pending
		for step := range int64(4) {
			pending, err := c.SaveAsync(t.Context(), at(step))
			require.NoError(t, err)
			saves = append(saves, pending)
			require.NoError(t, count(t, c))
		}
		for _, pending := range saves {
			require.NoError(t, pending.Wait(t.Context()))
		}
		require.EqualValues(t, 3, jobtest.Load(t, c)[0].Status.Step)
		requireCounts(t, c, 3, 3)
	})
}

func TestARestartedServerRollsBackTheWholeJob(t *testing.T) {
	for restarted := range 2 {
		job := jobtest.Start(t, 2, counters(ps.Async, 2))
		clients := dialAll(job, 2)
		countAndSave(t, clients, 1)
		require.NoError(t, count(t, clients[0]))

		job.Crash(restarted)
		job.Restart(restarted)
		for _, c := range clients {
			require.ErrorIs(t, denseOf(t, c).Pull(t.Context(), make([]float32, denseSize)), client.ErrInterrupted)
			_, err := c.Save(t.Context(), at(2))
			require.ErrorIs(t, err, client.ErrInterrupted)
		}
		require.EqualValues(t, 1, jobtest.Load(t, clients...)[1].Status.Step)
		requireCounts(t, clients[1], 2, 2)
	}
}

func TestARestartedTrainerWakesTheOthers(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Sync, 2))
	clients := dialAll(job, 2)
	countAndSave(t, clients, 1)
	require.NoError(t, count(t, clients[0]))

	clients[0] = job.Dial(0)
	require.NoError(t, jobtest.Together(clients, func(trainer int, c *client.Client) error {
		if trainer == 1 { // waits on server 1 alone
			if _, err := c.Receive(t.Context(), 0); !errors.Is(err, client.ErrInterrupted) {
				t.Errorf("Receive returned %v", err)
			}
		}
		_, err := c.Load(t.Context())
		return errors.Join(err, c.Barrier(t.Context()))
	}))
	requireCounts(t, clients[0], 1, 2)
}

func TestAHalfAppliedPushCannotBeSaved(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 1))
	c := job.Dial(0)
	countAndSave(t, []*client.Client{c}, 1)
	job.Crash(1)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.Error(t, denseOf(t, c).Push(ctx, filled(denseSize, 1)))
	_, err := c.Save(t.Context(), at(2))
	require.ErrorIs(t, err, client.ErrInterrupted)
}

func TestAllServersFallBackFromDamage(t *testing.T) {
	dir := t.TempDir()
	c := jobtest.StartOn(t, fs.Local(dir), 2, counters(ps.Async, 1)).Dial(0)
	countAndSave(t, []*client.Client{c}, 1)
	countAndSave(t, []*client.Client{c}, 2)
	var shares []string
	require.NoError(t, filepath.WalkDir(filepath.Join(dir, "ckpt-00000002"), func(path string, entry os.DirEntry, err error) error {
		if err == nil && entry.Name() == "state" {
			shares = append(shares, path)
		}
		return err
	}))
	require.Len(t, shares, 2)
	require.NoError(t, os.Truncate(shares[1], 1))

	// Server 0 alone would have started from the newer checkpoint.
	c = jobtest.StartOn(t, fs.Local(dir), 2, counters(ps.Async, 1)).Dial(0)
	require.EqualValues(t, 1, jobtest.Load(t, c)[0].Status.Step)
	requireCounts(t, c, 1, 1)
}

func TestTrainingGoesOnAfterAFailedSave(t *testing.T) {
	var failures atomic.Int32
	root := fstest.Intercept(fs.Local(t.TempDir()), func(_ context.Context, call fstest.Call) error {
		if call.Op == "Create" && path.Base(call.Name) == "state" && failures.Add(-1) == 0 {
			return syscall.ENOSPC
		}
		return nil
	})
	opts := counters(ps.Sync, 1)
	opts.Checkpoints.Deltas = true
	clients := dialAll(jobtest.StartOn(t, root, 2, opts), 1)
	countAndSave(t, clients, 1)

	failures.Store(1) // on one server only
	require.NoError(t, count(t, clients[0]))
	_, err := clients[0].Save(t.Context(), at(2))
	require.ErrorContains(t, err, "no space left")
	require.NotErrorIs(t, err, client.ErrInterrupted)

	countAndSave(t, clients, 3)
	require.EqualValues(t, 3, jobtest.Load(t, clients...)[0].Status.Step)
	requireCounts(t, clients[0], 3, 3)
}

func TestAFencedJobIsToldSoAndDoesNotRollBack(t *testing.T) {
	old := jobtest.Start(t, 2, counters(ps.Async, 1))
	c := old.Dial(0)
	countAndSave(t, []*client.Client{c}, 1)
	jobtest.Load(t, jobtest.StartOn(t, old.Root, 1, counters(ps.Async, 1)).Dial(0))
	_, err := c.Save(t.Context(), at(2))
	require.ErrorIs(t, err, checkpoint.ErrFenced)
	require.NotErrorIs(t, err, client.ErrInterrupted)
}

func TestMessagesArriveInOrder(t *testing.T) {
	clients := dialAll(jobtest.Start(t, 2, counters(ps.Sync, 2)), 2)
	var got []byte
	require.NoError(t, jobtest.Together(clients, func(trainer int, c *client.Client) (err error) {
		for i := 0; i < 40 && err == nil; i++ {
			if trainer == 0 {
				err = c.Send(t.Context(), 1, []byte{byte('0' + i%10)})
				continue
			}
			var message []byte
			message, err = c.Receive(t.Context(), 0)
			got = append(got, message...)
		}
		return err
	}))
	require.Equal(t, "0123456789012345678901234567890123456789", string(got))
}

func TestDialChecksTheJob(t *testing.T) {
	job := jobtest.Start(t, 3, counters(ps.Async, 1))
	a := job.Addresses
	for want, addresses := range map[string][]string{
		"no server addresses":                     nil,
		"missing port":                            {"localhost"},
		"the job has 3 servers, but 2 were given": a[:2],
		"not that of server 0":                    {a[1], a[0], a[2]},
	} {
		_, err := client.Dial(t.Context(), addresses, client.Options{})
		require.ErrorContains(t, err, want)
	}
	_, err := client.Dial(t.Context(), a, client.Options{Trainer: 1})
	require.ErrorContains(t, err, "no trainer 1 among 1")

	c, err := client.Dial(t.Context(), []string{a[0], a[2], a[1]}, client.Options{})
	require.NoError(t, err)
	defer c.Close()
	require.ErrorContains(t, denseOf(t, c).Pull(t.Context(), make([]float32, denseSize)), "out of order")
}

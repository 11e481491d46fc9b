package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// rejoin dials as a restarted trainer would, and checks the step that it resumes from.
func rejoin(t *testing.T, job *jobtest.Job, trainer int, step int64) *client.Client {
	t.Helper()
	c := job.Dial(trainer)
	requireRejoinsAt(t, c, step)
	return c
}

func requireRejoinsAt(t *testing.T, c *client.Client, step int64) {
	t.Helper()
	last, err := c.Rejoin(t.Context())
	require.NoError(t, err)
	require.Equal(t, step, last.Status.Step)
}

func countAndReport(t *testing.T, c *client.Client, step int64) {
	t.Helper()
	require.NoError(t, count(t, c))
	require.NoError(t, c.Report(t.Context(), at(step)))
}

// inBackground returns a function that waits for fn.
func inBackground(fn func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- fn() }()
	return func() error { return <-done }
}

// awaitStatus returns once the job's status passes check.
func awaitStatus(t *testing.T, c *client.Client, check func(client.JobStatus) bool) (status client.JobStatus) {
	t.Helper()
	require.Eventually(t, func() bool {
		status, _ = c.Status(t.Context())
		return status.State != "" && check(status)
	}, time.Minute, 2*time.Millisecond)
	return status
}

func awaitWaitFor(t *testing.T, c *client.Client, trainers int) {
	t.Helper()
	awaitStatus(t, c, func(s client.JobStatus) bool { return len(s.WaitingFor) == trainers })
}

func TestRejoinRollsNothingBack(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 2))
	steady, old := rejoin(t, job, 0, 0), rejoin(t, job, 1, 0)
	countAndReport(t, steady, 10)
	countAndReport(t, old, 20)

	restarted := rejoin(t, job, 1, 20)
	require.NoError(t, count(t, steady))
	require.NoError(t, count(t, restarted))
	for range 2 {
		require.ErrorIs(t, count(t, old), checkpoint.ErrFenced)
	}
	requireCounts(t, steady, 4, 4)
}

func TestAFinishedTrainerDoesNotBlockRecovery(t *testing.T) {
	for restarted := range 2 {
		job := jobtest.Start(t, 2, counters(ps.Async, 2))
		c, done := rejoin(t, job, 0, 0), rejoin(t, job, 1, 0)
		countAndReport(t, c, 1)
		require.NoError(t, count(t, done))
		require.NoError(t, done.Finish(t.Context(), at(7)))
		countAndReport(t, c, 2)

		job.Crash(restarted)
		job.Restart(restarted)
		require.ErrorIs(t, count(t, c), client.ErrInterrupted)
		requireRejoinsAt(t, c, 1)
		requireCounts(t, c, 2, 2)
		countAndSave(t, []*client.Client{c}, 2)
		rejoin(t, job, 1, 7)
	}
}

func TestRejoinTakesOverAWaitAtABarrier(t *testing.T) {
	job := jobtest.Start(t, 1, counters(ps.Async, 2))
	steady, old := rejoin(t, job, 0, 0), rejoin(t, job, 1, 0)
	countAndReport(t, old, 1)
	waited := inBackground(func() error { return old.EndStep(t.Context(), at(2)) })
	awaitWaitFor(t, steady, 1)

	restarted := rejoin(t, job, 1, 1)
	require.ErrorIs(t, waited(), checkpoint.ErrFenced)
	countAndSave(t, []*client.Client{steady, restarted}, 2)
}

func TestRejoinLevelsABarrierThatReachedOneServer(t *testing.T) {
	for reached := range 2 {
		job := jobtest.Start(t, 2, counters(ps.Async, 2))
		steady := rejoin(t, job, 0, 0)
		waited := inBackground(func() error { return steady.EndStep(t.Context(), at(1)) })
		status, err := wire.NewMemberClient(job.Raw(0)).Status(t.Context(), &wire.Empty{})
		require.NoError(t, err)
		call := &wire.Call{Session: status.Session, Server: uint32(reached), Trainer: 1, Client: "dying", Sequence: 1}
		_, err = wire.NewTablesClient(job.Raw(reached)).Barrier(t.Context(), &wire.BarrierRequest{Call: call, Status: []byte(`{"step":1}`)})
		require.NoError(t, err)

		restarted := rejoin(t, job, 1, 1)
		require.NoError(t, waited())
		countAndSave(t, []*client.Client{steady, restarted}, 2)
	}
}

func TestRejoinAfterATimeoutKeepsWhatWasPushed(t *testing.T) {
	opts := counters(ps.Async, 2)
	opts.Timeout = time.Second
	c := rejoin(t, jobtest.Start(t, 1, opts), 0, 0)
	countAndReport(t, c, 1)
	require.ErrorIs(t, c.Barrier(t.Context()), client.ErrInterrupted)
	requireRejoinsAt(t, c, 1)
	requireCounts(t, c, 1, 1)
}

func TestRejoinFollowsAnotherTrainersRollback(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 2))
	clients := []*client.Client{rejoin(t, job, 0, 0), rejoin(t, job, 1, 0)}
	countAndSave(t, clients, 1)
	countAndSave(t, clients, 2)
	loaded := inBackground(func() error {
		_, err := clients[1].LoadNumber(t.Context(), 1)
		return err
	})
	awaitWaitFor(t, clients[0], 1)
	requireRejoinsAt(t, clients[0], 1)
	require.NoError(t, loaded())
	requireCounts(t, clients[0], 2, 2)
}

func TestASyncJobCannotBeRejoined(t *testing.T) {
	c := jobtest.Start(t, 1, counters(ps.Sync, 1)).Dial(0)
	require.ErrorIs(t, c.Report(t.Context(), at(1)), client.ErrRefused)
	_, err := c.Rejoin(t.Context())
	require.ErrorIs(t, err, client.ErrRefused)
}

func TestAReaderFollowsTheJob(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 2))
	clients, reader := dialAll(job, 2), job.Dial(0)
	countAndSave(t, clients, 1)
	require.NoError(t, count(t, clients[0]))
	requireCounts(t, reader, 3, 3)

	loaded := inBackground(func() error {
		_, err := clients[0].Load(t.Context())
		return err
	})
	require.Eventually(t, func() bool { return count(t, clients[1]) != nil }, time.Minute, time.Millisecond)
	require.ErrorIs(t, denseOf(t, reader).Pull(t.Context(), make([]float32, denseSize)), client.ErrInterrupted)
	jobtest.Load(t, clients[1])
	require.NoError(t, loaded())
	require.NoError(t, count(t, clients[0]))
	requireCounts(t, reader, 3, 3)
	require.NoError(t, count(t, clients[1]), "the reader disturbed nobody")

	for restarted := range 2 { // with no trainer to begin the next session
		job.Crash(restarted)
		job.Restart(restarted)
		weights := make([]float32, denseSize)
		pending, err := denseOf(t, reader).PullAsync(t.Context(), weights)
		require.NoError(t, err)
		require.NoError(t, pending.Wait(t.Context()))
		require.Equal(t, filled(denseSize, 2), weights)
	}
}

func TestAReaderLeavesAnInterruptedJobItsChanges(t *testing.T) {
	job := jobtest.Start(t, 1, counters(ps.Async, 2))
	c, reader := job.Dial(0), job.Dial(0)
	require.NoError(t, count(t, c))
	requireCounts(t, reader, 1, 1)
	ctx, cancel := context.WithCancel(t.Context())
	loaded := inBackground(func() error {
		_, err := job.Dial(1).Load(ctx)
		return err
	})
	awaitWaitFor(t, reader, 1)
	cancel()
	require.Error(t, loaded())
	awaitStatus(t, reader, func(s client.JobStatus) bool { return s.State == "interrupted" })

	require.ErrorIs(t, denseOf(t, reader).Pull(t.Context(), make([]float32, denseSize)), client.ErrInterrupted)
	require.NoError(t, job.Terminate(0))
	job.Restart(0)
	requireCounts(t, reader, 1, 1)
}

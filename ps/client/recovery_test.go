package client_test

import (
	"context"
	"path"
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
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/migrate"
	"github.com/ckpt/ckpt/trainstatus"
)

func interrupt(t *testing.T, job *jobtest.Job) {
	for i := range job.Addresses {
		_, err := wire.NewMemberClient(job.Raw(i)).Interrupt(t.Context(), &wire.Empty{})
		require.NoError(t, err)
	}
}

func TestRejoinRollsNothingBackWhenStorageFails(t *testing.T) {
	var isFull atomic.Bool
	root := fstest.Intercept(fs.Local(t.TempDir()), func(_ context.Context, call fstest.Call) error {
		if call.Op == "Create" && path.Base(call.Name) == "state" && isFull.Load() {
			return syscall.ENOSPC
		}
		return nil
	})
	job := jobtest.StartOn(t, root, 2, counters(ps.Async, 1))
	c := rejoin(t, job, 0, 0)
	countAndReport(t, c, 1)
	interrupt(t, job)

	isFull.Store(true)
	_, err := c.Rejoin(t.Context())
	require.ErrorContains(t, err, syscall.ENOSPC.Error())
	isFull.Store(false)
	requireRejoinsAt(t, c, 1)
	requireCounts(t, c, 1, 1)
}

func TestRejoinDoesNotTakeTheRootBackFromAnotherJob(t *testing.T) {
	old := jobtest.Start(t, 1, counters(ps.Async, 1))
	c := rejoin(t, old, 0, 0)
	current := rejoin(t, jobtest.StartOn(t, old.Root, 1, counters(ps.Async, 1)), 0, 0)
	interrupt(t, old)
	_, err := c.Rejoin(t.Context())
	require.ErrorIs(t, err, checkpoint.ErrFenced)
	countAndSave(t, []*client.Client{current}, 1)
}

func TestTerminationSavesAStateThatChangedAlone(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 1))
	c := job.Dial(0)
	states := track(t, []*client.Client{c})
	requireRejoinsAt(t, c, 0)
	for i, step := range []int64{1, 1, 2} {
		states[0].Steps = int64(10 + i)
		require.NoError(t, c.Report(t.Context(), at(step)))
		require.NoError(t, job.Terminate(i%2))
		job.Restart(i % 2)
		requireRejoinsAt(t, c, step)
		require.EqualValues(t, 10+i, states[0].Steps)
	}

	require.NoError(t, c.Report(t.Context(), at(2)))
	require.NoError(t, job.Terminate(0))
	newest, err := checkpoint.Store{FS: job.Root}.Describe(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.EqualValues(t, 3, newest.Number, "nothing has changed")
}

func TestAJobThatIsFencedOrInterruptedExportsNothing(t *testing.T) {
	for want, disturb := range map[error]func(*jobtest.Job){
		client.ErrInterrupted: func(job *jobtest.Job) { interrupt(t, job) },
		checkpoint.ErrFenced: func(job *jobtest.Job) {
			_, err := checkpoint.Store{FS: job.Root}.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
			require.NoError(t, err)
		},
	} {
		opts := counters(ps.Async, 1)
		opts.Exports = fs.Local(t.TempDir())
		job := jobtest.Start(t, 2, opts)
		clients := dialAll(job, 1)
		countAndSave(t, clients, 1)
		countAndSave(t, clients, 2)
		disturb(job)

		_, err := clients[0].Export(t.Context(), ps.BaseExport)
		require.ErrorIs(t, err, want)
		_, err = checkpoint.Store{FS: opts.Exports}.Describe(t.Context(), checkpoint.Newest)
		require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	}
}

func TestADroppedPartOfATrainersStateStartsAfresh(t *testing.T) {
	opts := counters(ps.Sync, 1)
	job := jobtest.Start(t, 1, opts)
	c := job.Dial(0)
	position, model, widerModel := 7, [1]int{1}, [2]int{5, 6}
	require.NoError(t, c.Track(t.Context(), checkpoint.Part{Name: "position", State: checkpoint.JSON(&position)}, checkpoint.Part{Name: "model", State: checkpoint.JSON(&model)}))
	countAndSave(t, []*client.Client{c}, 1)
	_, err := migrate.Run(t.Context(), job.Root, migrate.Options{Dense: opts.Dense, Sparse: opts.Sparse, Drop: []string{"trainer-00000.model"}})
	require.NoError(t, err)

	job = jobtest.StartOn(t, job.Root, 1, opts)
	_, err = job.Dial(0).SaveNow(t.Context()) // before any trainer has loaded
	require.NoError(t, err)
	c, position = job.Dial(0), 0
	require.NoError(t, c.Track(t.Context(), checkpoint.Part{Name: "position", State: checkpoint.JSON(&position)}, checkpoint.Part{Name: "model", State: checkpoint.JSON(&widerModel)}))
	widerModel[0] = 99
	require.EqualValues(t, 1, jobtest.Load(t, c)[0].Status.Step)
	require.Equal(t, 7, position)
	require.Equal(t, [2]int{5, 6}, widerModel)
}

func TestAMissingStateIsRefusedAtTheStartOfALaterEpoch(t *testing.T) {
	clients := dialAll(jobtest.Start(t, 1, counters(ps.Sync, 1)), 1)
	_, err := clients[0].Save(t.Context(), trainstatus.Status{Epoch: 3})
	require.NoError(t, err)
	track(t, clients)
	_, err = clients[0].Load(t.Context())
	require.ErrorIs(t, err, checkpoint.ErrIncompatible)
}

func TestTerminationSavesAStepWhosePushesWereHeldDuringASave(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Sync, 1))
	c := job.Dial(0)
	require.NoError(t, count(t, c))
	_, err := job.Dial(0).SaveNow(t.Context())
	require.NoError(t, err)
	require.NoError(t, c.EndStep(t.Context(), at(1)))

	require.NoError(t, job.Terminate(0))
	job.Restart(0)
	require.EqualValues(t, 1, jobtest.Load(t, c)[0].Status.Step)
	requireCounts(t, c, 1, 1)
}

func TestAFencedJobIsStuck(t *testing.T) {
	root := fs.Local(t.TempDir())
	c := jobtest.StartOn(t, root, 1, counters(ps.Async, 1)).Dial(0)
	jobtest.Load(t, c)
	rival, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
	require.NoError(t, err)
	defer rival.Close()
	_, err = c.Save(t.Context(), at(1))
	require.ErrorIs(t, err, checkpoint.ErrFenced)
	status, err := c.Status(t.Context())
	require.NoError(t, err)
	require.Contains(t, status.Problems[0], "no longer save")
}

func TestEndDayRefusesAMistypedYear(t *testing.T) {
	c := jobtest.Start(t, 1, counters(ps.Async, 1)).Dial(0)
	_, _, err := sparseOf(t, c).EndDay(t.Context(), time.Now().AddDate(36, 0, 0))
	require.ErrorIs(t, err, client.ErrRefused)
}

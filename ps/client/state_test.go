package client_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
)

// own is a trainer's state. Padding makes it span several messages.
type own struct {
	Steps   int64
	Trainer int
	Padding string
}

func track(t *testing.T, clients []*client.Client) []own {
	states := make([]own, len(clients))
	for trainer, c := range clients {
		states[trainer] = own{Trainer: trainer, Padding: strings.Repeat("abcdefg", 20_000)}
		require.NoError(t, c.Track(t.Context(), checkpoint.Part{Name: "own", State: checkpoint.JSON(&states[trainer])}))
	}
	return states
}

// trainUntilInterrupted counts steps in the tables and in each trainer's own state.
func trainUntilInterrupted(t *testing.T, clients []*client.Client, states []own) func() error {
	return inBackground(func() error {
		return jobtest.Together(clients, func(trainer int, c *client.Client) (err error) {
			for err == nil {
				states[trainer].Steps++
				err = errors.Join(count(t, c), c.Barrier(t.Context()), c.EndStep(t.Context(), at(states[trainer].Steps)))
			}
			return err
		})
	})
}

func TestOwnStateCommitsWithTheTables(t *testing.T) {
	opts := counters(ps.Sync, 2)
	opts.MaxMessageBytes = 64 << 10
	job := jobtest.Start(t, 2, opts)
	clients := dialAll(job, 2)
	states := track(t, clients)
	initial := states[1]

	states[1].Steps = 99
	jobtest.Load(t, clients...)
	require.Equal(t, initial, states[1], "with no checkpoint it starts over")
	states[0].Steps, states[1].Steps = 1, 2
	countAndSave(t, clients, 1)

	opts.Trainers = 3
	clients = dialAll(jobtest.StartOn(t, job.Root, 1, opts), 3)
	loaded := track(t, clients)
	jobtest.Load(t, clients...)
	require.Equal(t, []own{states[0], states[1], states[0]}, loaded)
	requireCounts(t, clients[0], 1, 2)

	var stored own
	_, err := checkpoint.Store{FS: job.Root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "trainer-00001.own", State: checkpoint.JSON(&stored)})
	require.NoError(t, err)
	require.Equal(t, states[1], stored)
}

func TestASaveThatTrainersDidNotAskForHoldsOneStep(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Sync, 2))
	clients, operator := dialAll(job, 2), job.Dial(0)
	states := track(t, clients)
	requireOneStep := func(number int64) int64 {
		var step int64
		require.NoError(t, jobtest.Together(clients, func(trainer int, c *client.Client) error {
			loaded, err := c.LoadNumber(t.Context(), number)
			if trainer == 0 {
				step = loaded.Status.Step
			}
			return err
		}))
		require.Equal(t, []int64{step, step}, []int64{states[0].Steps, states[1].Steps})
		requireCounts(t, clients[0], float32(step), float32(2*step))
		return step
	}
	awaitSteps := func(n int64) int64 {
		from := awaitStatus(t, operator, func(client.JobStatus) bool { return true }).Trainers[0].Status.Step
		return awaitStatus(t, operator, func(s client.JobStatus) bool { return s.Trainers[0].Status.Step >= from+n }).Trainers[0].Status.Step
	}

	jobtest.Load(t, clients...)
	trained := trainUntilInterrupted(t, clients, states)
	reached := map[int64]int64{} // before each checkpoint
	var number int64
	for range 3 {
		step := awaitSteps(3)
		var err error
		number, err = operator.SaveNow(t.Context())
		require.NoError(t, err)
		reached[number] = step
	}
	reached[number+1] = awaitSteps(3)
	require.NoError(t, job.Terminate(1))
	job.Restart(1)
	require.ErrorIs(t, trained(), client.ErrInterrupted)
	for number, step := range reached {
		require.GreaterOrEqual(t, requireOneStep(number), step)
	}
}

func TestRejoinReturnsTheStateOfItsStatus(t *testing.T) {
	job := jobtest.Start(t, 2, counters(ps.Async, 1))
	c := job.Dial(0)
	states := track(t, []*client.Client{c})
	requireRejoinsAt(t, c, 0)
	states[0].Steps = 1
	countAndReport(t, c, 1)
	states[0].Steps = 2
	require.NoError(t, c.EndStep(t.Context(), at(2)))

	requireRejoinsAt(t, c, 1)
	require.EqualValues(t, 1, states[0].Steps)
}

func TestAToolsSaveKeepsTheTrainersState(t *testing.T) {
	job := jobtest.Start(t, 1, counters(ps.Sync, 1))
	clients := dialAll(job, 1)
	track(t, clients)[0].Steps = 1
	countAndSave(t, clients, 1)

	job = jobtest.StartOn(t, job.Root, 2, counters(ps.Sync, 1))
	number, err := job.Dial(0).SaveNow(t.Context())
	require.NoError(t, err)
	clients = dialAll(job, 1)
	states := track(t, clients)
	require.Equal(t, number, jobtest.Load(t, clients...)[0].Number)
	require.EqualValues(t, 1, states[0].Steps)
}

func TestDamagedOwnStateFallsBack(t *testing.T) {
	dir := t.TempDir()
	clients := dialAll(jobtest.StartOn(t, fs.Local(dir), 2, counters(ps.Sync, 1)), 1)
	states := track(t, clients)
	for step := range int64(3) {
		states[0].Steps = step + 1
		countAndSave(t, clients, step+1)
	}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err != nil || entry.IsDir() || strings.Contains(path, "ckpt-00000001") {
			return err
		}
		data, err := os.ReadFile(path)
		if err != nil || !strings.Contains(string(data), "abcdefg") {
			return err
		}
		return os.WriteFile(path, []byte(strings.Replace(string(data), "abcdefg", "ABCDEFG", 1)), 0o666)
	}))
	require.EqualValues(t, 1, jobtest.Load(t, clients...)[0].Status.Step)
	require.EqualValues(t, 1, states[0].Steps)
	requireCounts(t, clients[0], 1, 1)
}

func TestOwnStateThatDoesNotFitIsRefused(t *testing.T) {
	opts := counters(ps.Sync, 1)
	opts.MaxMessageBytes = 64 << 10
	clients := dialAll(jobtest.Start(t, 1, opts), 1)
	countAndSave(t, clients, 1)
	states := track(t, clients)
	states[0].Padding = strings.Repeat("x", 17*opts.MaxMessageBytes)
	_, err := clients[0].Save(t.Context(), at(2))
	require.ErrorIs(t, err, client.ErrRefused)
	require.ErrorContains(t, err, "16 times the message limit")
	require.NoError(t, count(t, clients[0]), "training can go on")

	_, err = clients[0].Load(t.Context())
	require.ErrorIs(t, err, checkpoint.ErrIncompatible)
	require.ErrorContains(t, err, "at step 1 with no state of its own")
	require.ErrorIs(t, count(t, clients[0]), client.ErrInterrupted)
}

package server_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/trainstatus"
)

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

func (b *logBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.text.String(), text)
}

func TestAStuckJobShows(t *testing.T) {
	var log logBuffer
	opts := summing(ps.Sync, 2)
	opts.StuckAfter, opts.Logger = 50*time.Millisecond, slog.New(slog.NewTextHandler(&log, nil))
	job := jobtest.Start(t, 2, opts)
	ctx, clients := t.Context(), []*client.Client{job.Dial(0), job.Dial(1)}
	listener := jobtest.Listen(t, "127.0.0.1:0")
	go func() { _ = job.Server(0).ServeMetrics(ctx, listener) }()
	get := func(path string) string {
		response, err := http.Get("http://" + listener.Addr().String() + path)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return response.Status + "\n" + string(body)
	}
	health := grpc_health_v1.NewHealthClient(job.Raw(0))
	isServing := func(service string) bool {
		reply, _ := health.Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: service})
		return reply.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING
	}
	awaitProblem := func(want string) {
		t.Helper()
		require.Eventually(t, func() bool {
			status, err := clients[1].Status(ctx)
			problems := strings.Join(status.Problems, "\n")
			return err == nil && strings.Contains(problems, want) && (problems == "") == (want == "") && isServing("job") == (want == "")
		}, time.Minute, 5*time.Millisecond, want)
		require.True(t, isServing(""), "the server itself is well")
		require.Equal(t, want == "", strings.HasPrefix(get("/healthz"), "200"))
	}

	awaitProblem("")
	jobtest.Load(t, clients...)
	require.NoError(t, jobtest.Together(clients, func(trainer int, c *client.Client) error {
		return c.EndStep(ctx, trainstatus.Status{Step: int64(7 + trainer)})
	}))
	awaitProblem("trainers [0 1] have been silent")

	waited := make(chan error)
	go func() { waited <- clients[0].Barrier(ctx) }()
	awaitProblem("waiting for trainers [1]")
	for _, line := range []string{"ckpt_ps_stuck 1", `ckpt_ps_trainer_awaited{trainer="1"} 1`, `ckpt_ps_trainer_step{trainer="1"} 8`} {
		require.Contains(t, get("/metrics"), line)
	}

	loading, giveUp := context.WithCancel(ctx)
	go func() { _, _ = job.Dial(1).Load(loading) }()
	require.ErrorContains(t, <-waited, "interrupted")
	awaitProblem("waiting for trainers [0]")
	giveUp()
	awaitProblem("no load for")
	require.True(t, log.has(`msg=interrupted reason="the job was interrupted: trainer 1 is loading"`))
	require.True(t, log.has("the job is stuck"))

	jobtest.Load(t, clients...)
	require.NoError(t, jobtest.Together(clients, func(_ int, c *client.Client) error { return c.Finish(ctx, trainstatus.Status{}) }))
	awaitProblem("")
	require.Contains(t, get("/metrics"), "ckpt_ps_stuck 0")
}

func TestTerminationDoesNotWaitForASaveThatIsStuck(t *testing.T) {
	job := jobtest.Start(t, 1, summing(ps.Sync, 1))
	c, operator := job.Dial(0), job.Dial(0)
	require.NoError(t, pushOnes(t, c))
	require.NoError(t, c.Barrier(t.Context()))
	saved, exited := make(chan error), make(chan error)
	go func() {
		_, err := operator.SaveNow(t.Context())
		saved <- err
	}()
	require.Eventually(t, func() bool { // its call shows as trainer 0's
		status, _ := c.Status(t.Context())
		return status.Trainers[0].Silent == 0
	}, time.Minute, time.Millisecond)
	go func() { exited <- job.Terminate(0) }()
	require.ErrorContains(t, <-saved, "shutting down")
	_ = c.EndStep(t.Context(), trainstatus.Status{Step: 1}) // the server may leave before it replies
	require.NoError(t, <-exited)
	require.EqualValues(t, 1, checkpoints(t, job.Root)[0].Status.Step)
}

package server_test

import (
	"errors"
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

// summing has a dense table of six weights that adds up what is pushed.
func summing(mode ps.Mode, trainers int) server.Options {
	return server.Options{
		Dense:    map[string]ps.DenseConfig{"dense": {Size: 6, Optimizer: ps.Sum, Mode: mode}},
		Sparse:   map[string]ps.SparseConfig{"sparse": {Dim: 1, Mode: mode}},
		Trainers: trainers,
	}
}

func six(value float32) []float32 { return slices.Repeat([]float32{value}, 6) }

func pushOnes(t *testing.T, c *client.Client) error {
	dense, err := c.Dense("dense")
	if err != nil {
		return err
	}
	return dense.Push(t.Context(), six(1))
}

func pull(t *testing.T, c *client.Client) []float32 {
	dense, err := c.Dense("dense")
	require.NoError(t, err)
	weights := six(0)
	require.NoError(t, dense.Pull(t.Context(), weights))
	return weights
}

func checkpoints(t *testing.T, root fs.FS) []checkpoint.Info {
	infos, err := checkpoint.Store{FS: root}.List(t.Context())
	if !errors.Is(err, checkpoint.ErrNoCheckpoint) {
		require.NoError(t, err)
	}
	return infos
}

func TestOpenRefusesBadOptions(t *testing.T) {
	for want, spoil := range map[string]func(*server.Options){
		"no tables":                 func(o *server.Options) { o.Dense, o.Sparse = nil, nil },
		"no server 1 among 1":       func(o *server.Options) { o.Index = 1 },
		"-1 trainers":               func(o *server.Options) { o.Trainers = -1 },
		"at least 64 KiB":           func(o *server.Options) { o.MaxMessageBytes = 100 },
		"printable ASCII":           func(o *server.Options) { o.Token = "a\nb" },
		`"../up": a name has`:       func(o *server.Options) { o.Sparse["../up"] = ps.SparseConfig{} },
		"reserved":                  func(o *server.Options) { o.Sparse["trainer-statuses"] = ps.SparseConfig{} },
		"both dense and sparse":     func(o *server.Options) { o.Sparse["dense"] = ps.SparseConfig{} },
		`table "big": 100000000 we`: func(o *server.Options) { o.Dense["big"] = ps.DenseConfig{Size: 1e8, Optimizer: ps.Sum} },
		"missing port":              func(o *server.Options) { o.Servers = []string{"127.0.0.1:1", "localhost"} },
	} {
		opts := summing(ps.Async, 1)
		spoil(&opts)
		_, err := server.Open(t.Context(), fs.Local(t.TempDir()), opts)
		require.ErrorContains(t, err, want)
	}
}

func TestServersMustAgree(t *testing.T) {
	opts := summing(ps.Async, 1)
	job := jobtest.Start(t, 2, opts)
	job.Crash(1)
	opts.Sparse["extra"] = ps.SparseConfig{}
	job.Restart(1)
	_, err := job.Dial(0).Load(t.Context())
	require.ErrorIs(t, err, checkpoint.ErrIncompatible)
	require.ErrorContains(t, err, "server 1")
}

// A client that skips the checks of package client gets no further.
func TestBadRequestsChangeNothing(t *testing.T) {
	opts := summing(ps.Async, 1)
	opts.MaxMessageBytes = 64 << 10
	job := jobtest.Start(t, 1, opts)
	ctx, tables, leader := t.Context(), wire.NewTablesClient(job.Raw(0)), wire.NewLeaderClient(job.Raw(0))
	description, err := leader.Describe(ctx, &wire.Empty{})
	require.NoError(t, err)
	session, err := leader.Attach(ctx, &wire.JoinRequest{Job: description.Job})
	require.NoError(t, err)
	var sequence uint64
	request := func(table string, keys []uint64, values ...float32) *wire.TableRequest {
		sequence++
		call := &wire.Call{Session: session.Id, Client: "raw", Sequence: sequence}
		return &wire.TableRequest{Call: call, Table: table, Keys: mem.Bytes(keys), Values: mem.Bytes(values)}
	}
	refusal := func(_ any, err error) codes.Code { return status.Code(err) }
	nan, oversized := float32(math.NaN()), make([]uint64, 5000)

	late := request("dense", nil, six(1)...)
	ragged := request("sparse", []uint64{1}, 0, 1, 0, 0, 0)
	ragged.Keys = ragged.Keys[:7]
	stranger := request("dense", nil, six(1)...)
	stranger.Call.Trainer = 1
	for i, code := range []codes.Code{
		refusal(tables.PushSparse(ctx, ragged)),
		refusal(tables.PushDense(ctx, late)),
		refusal(tables.PushDense(ctx, stranger)),
		refusal(tables.PushDense(ctx, &wire.TableRequest{Table: "dense"})),
		refusal(tables.PushDense(ctx, request("dense", nil, 1))),
		refusal(tables.PushDense(ctx, request("dense", nil, 1, 1, 1, 1, 1, nan))),
		refusal(tables.PushDense(ctx, request("sparse", nil, six(1)...))),
		refusal(tables.PushSparse(ctx, request("../../etc", []uint64{1}, 0, 1, 0, 0, 0))),
		refusal(tables.PushSparse(ctx, request("sparse", []uint64{1, 2}, 0, 1, 0, 0, 0))),
		refusal(tables.PushSparse(ctx, request("sparse", []uint64{1, 2}, 0, 1, 0, 0, 0, 0, 1, 0, 0, nan))),
		refusal(tables.WriteBack(ctx, request("sparse", []uint64{1}, 0))),
		refusal(tables.SetRateScale(ctx, request("dense", nil))),
		refusal(tables.Fetch(ctx, request("sparse", oversized))),
		refusal(tables.Barrier(ctx, &wire.BarrierRequest{Call: request("", nil).Call, Status: []byte("{")})),
		refusal(leader.Save(ctx, &wire.SaveRequest{Session: session.Id, Round: 5})),
	} {
		require.Equal(t, codes.InvalidArgument, code, "request %d", i)
	}
	tooLarge := request("sparse", oversized, slices.Repeat([]float32{0, 1, 0, 0, 0}, len(oversized))...)
	require.Equal(t, codes.ResourceExhausted, refusal(tables.PushSparse(ctx, tooLarge)))

	c := job.Dial(0)
	require.Equal(t, six(0), pull(t, c))
	stats, err := c.Stats(ctx)
	require.NoError(t, err)
	require.Zero(t, stats["sparse"].Rows)

	// The same bytes reach a client that decodes them as the .proto says.
	require.NoError(t, pushOnes(t, c))
	reply, err := tables.PullDense(ctx, request("dense", nil))
	require.NoError(t, err)
	require.Equal(t, mem.Bytes(six(1)), reply.Values)
}

func TestPushesThatWaitForABarrierAreBounded(t *testing.T) {
	const size = 16_000
	job := jobtest.Start(t, 1, server.Options{
		Dense:           map[string]ps.DenseConfig{"dense": {Size: size, Optimizer: ps.Sum, Mode: ps.Sync}},
		MaxMessageBytes: 64 << 10,
	})
	c := job.Dial(0)
	dense, err := c.Dense("dense")
	require.NoError(t, err)
	for range 16 {
		require.NoError(t, dense.Push(t.Context(), make([]float32, size)))
	}
	require.ErrorContains(t, dense.Push(t.Context(), make([]float32, size)), "waiting for a barrier")
	require.NoError(t, c.Barrier(t.Context()))
	require.NoError(t, dense.Push(t.Context(), make([]float32, size)))
}

func TestTerminationSavesOnceAndOnlyChanges(t *testing.T) {
	job := jobtest.Start(t, 3, summing(ps.Async, 1))
	require.NoError(t, pushOnes(t, job.Dial(0)))
	var all sync.WaitGroup
	errs := make([]error, 3)
	for i := range errs {
		all.Go(func() { errs[i] = job.Terminate(i) })
	}
	all.Wait()
	require.NoError(t, errors.Join(errs...))
	require.Len(t, checkpoints(t, job.Root), 1)

	job = jobtest.StartOn(t, job.Root, 1, summing(ps.Async, 1))
	require.Equal(t, six(1), pull(t, job.Dial(0)))
	require.NoError(t, job.Terminate(0))
	require.Len(t, checkpoints(t, job.Root), 1)
}

// Every third round ends a step. The others leave the tables ahead of any status.
func TestTerminationDuringTrainingSavesAWholeStep(t *testing.T) {
	for attempt := range 6 {
		job := jobtest.Start(t, 3, summing(ps.Sync, 2))
		clients := []*client.Client{job.Dial(0), job.Dial(1)}
		jobtest.Load(t, clients...)
		underway, trained := make(chan struct{}), make(chan error)
		go func() {
			trained <- jobtest.Together(clients, func(trainer int, c *client.Client) (err error) {
				for round := int64(1); err == nil; round++ {
					if trainer == 0 && round == int64(5+attempt) {
						close(underway)
					}
					if err = pushOnes(t, c); err == nil && round%3 == 0 {
						err = c.EndStep(t.Context(), trainstatus.Status{Step: round})
					} else if err == nil {
						err = c.Barrier(t.Context())
					}
				}
				return err
			})
		}()
		<-underway
		require.NoError(t, job.Terminate(attempt%3))
		job.Restart(attempt % 3)
		require.ErrorIs(t, <-trained, client.ErrInterrupted)

		step := jobtest.Load(t, clients...)[0].Status.Step
		require.GreaterOrEqual(t, step, int64(4+attempt), "no ended round is lost")
		require.Equal(t, six(float32(step)), pull(t, clients[0]))
	}
}

func TestTerminationSavesNoMixedState(t *testing.T) {
	t.Run("between steps", func(t *testing.T) {
		opts := summing(ps.Sync, 1)
		opts.Timeout = 200 * time.Millisecond
		job := jobtest.Start(t, 1, opts)
		c := job.Dial(0)
		require.NoError(t, errors.Join(pushOnes(t, c), c.Barrier(t.Context())))
		require.ErrorContains(t, job.Terminate(0), "between steps")
		require.Empty(t, checkpoints(t, job.Root))
	})
	for restarted := range 2 {
		t.Run("after a restart", func(t *testing.T) {
			job := jobtest.Start(t, 2, summing(ps.Async, 1))
			require.NoError(t, pushOnes(t, job.Dial(0)))
			job.Crash(restarted)
			job.Restart(restarted)
			require.ErrorContains(t, job.Terminate(1-restarted), "save before exit")
			require.NoError(t, job.Terminate(restarted))
			require.Empty(t, checkpoints(t, job.Root))
		})
	}
}

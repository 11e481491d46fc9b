// Package jobtest runs a job's parameter servers on loopback for tests.
package jobtest

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
)

// A Job is a set of running servers. They stop when the test ends.
type Job struct {
	Root      fs.FS
	Addresses []string

	t       testing.TB
	opts    server.Options
	running []*process
}

type process struct {
	*server.Server
	terminate context.CancelFunc
	wait      func() error
}

// Start runs servers on a new root.
func Start(t testing.TB, servers int, opts server.Options) *Job {
	return StartOn(t, fs.Local(t.TempDir()), servers, opts)
}

// StartOn runs servers on root.
func StartOn(t testing.TB, root fs.FS, servers int, opts server.Options) *Job {
	j := &Job{Root: root, t: t, opts: opts, running: make([]*process, servers)}
	listeners := make([]net.Listener, servers)
	for i := range listeners {
		listeners[i] = Listen(t, "127.0.0.1:0")
		j.Addresses = append(j.Addresses, listeners[i].Addr().String())
	}
	for i, listener := range listeners {
		j.serve(i, listener)
	}
	return j
}

// Listen binds an address until the test ends.
func Listen(t testing.TB, address string) net.Listener {
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func (j *Job) serve(index int, listener net.Listener) {
	opts := j.opts
	opts.Servers, opts.Index = j.Addresses, index
	s, err := server.Open(j.t.Context(), j.Root, opts)
	require.NoError(j.t, err)
	ctx, terminate := context.WithCancel(context.Background())
	exited := make(chan error, 1)
	go func() { exited <- s.Serve(ctx, listener) }()
	p := &process{s, terminate, sync.OnceValue(func() error { return <-exited })}
	j.running[index] = p
	j.t.Cleanup(func() { j.crash(p) })
}

// Server returns a running server.
func (j *Job) Server(index int) *server.Server { return j.running[index].Server }

// Terminate does to a server what SIGTERM does, and returns its exit error.
func (j *Job) Terminate(index int) error {
	j.running[index].terminate()
	return j.Wait(index)
}

// Wait returns a server's exit error.
func (j *Job) Wait(index int) error { return j.running[index].wait() }

// Crash ends a server without a save.
func (j *Job) Crash(index int) { j.crash(j.running[index]) }

func (j *Job) crash(p *process) {
	_, err := wire.NewMemberClient(p.Conn()).Stop(context.Background(), &wire.Empty{})
	require.NoError(j.t, err)
	_ = p.wait() // tests that care have asked already
	p.terminate()
}

// Restart starts a server that has exited again, on its old address.
func (j *Job) Restart(index int) { j.serve(index, Listen(j.t, j.Addresses[index])) }

// Dial connects as one trainer.
func (j *Job) Dial(trainer int) *client.Client {
	c, err := client.Dial(j.t.Context(), j.Addresses, client.Options{Trainer: trainer, Timeout: time.Minute})
	require.NoError(j.t, err)
	j.t.Cleanup(func() { require.NoError(j.t, c.Close()) })
	return c
}

// Raw connects to one server with none of the client's checks.
func (j *Job) Raw(index int) *grpc.ClientConn {
	conn, err := wire.Dial(j.Addresses[index], nil, "")
	require.NoError(j.t, err)
	j.t.Cleanup(func() { conn.Close() })
	return conn
}

// Together runs fn for every client at once, and returns the first error.
func Together(clients []*client.Client, fn func(trainer int, c *client.Client) error) error {
	var group errgroup.Group
	for trainer, c := range clients {
		group.Go(func() error { return fn(trainer, c) })
	}
	return group.Wait()
}

// Load has all clients load, and returns what each got.
func Load(t testing.TB, clients ...*client.Client) []client.Checkpoint {
	loaded := make([]client.Checkpoint, len(clients))
	require.NoError(t, Together(clients, func(trainer int, c *client.Client) (err error) {
		loaded[trainer], err = c.Load(t.Context())
		return err
	}))
	return loaded
}

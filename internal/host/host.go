// Package host does the engine's work for another process, which holds the other end of a
// socket. Tensors pass through memory that both have mapped. `ckpt agent` serves the one
// trainer that started it, and `ckpt run` serves whatever its child starts.
package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/ckpt/ckpt/internal/host/buffers"
	"github.com/ckpt/ckpt/internal/host/psclient"
	"github.com/ckpt/ckpt/internal/host/reader"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/host/writer"
)

// A Job is what the host does for one connection. The first request chooses it.
type Job interface {
	// Serve returns the result that package wire names for the request.
	Serve(ctx context.Context, r *wire.Request) (any, error)
	// Finish runs once the client has gone, and returns the failures that it has not heard of.
	Finish(ctx context.Context) error
}

// A Supervisor is `ckpt run`, which is the root's writer when its child starts.
type Supervisor interface {
	// Attach returns a job that saves folders through the supervisor's own Saver.
	Attach() (Job, wire.Attached)
	writer.Supervisor
}

// A Host serves any number of connections at once.
type Host struct {
	// Logger hears what a client no longer can.
	Logger *slog.Logger
	// Supervisor is nil in an agent.
	Supervisor Supervisor

	presences writer.Presences
}

// Serve answers requests until the client hangs up or dead is closed, and then finishes the
// saves that it was handed. dead is for a socket that a fork of the client keeps open. The
// end of ctx gives up all work.
func (h *Host) Serve(ctx context.Context, conn *net.UnixConn, dead <-chan struct{}) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	buffer, err := buffers.New()
	if err != nil {
		conn.Close()
		return err
	}
	defer buffer.Close()
	link := wire.Greet(conn, buffer.File())
	buffer.ListenTo(link)
	t := trainer.New(link, buffer, h.Logger, abort)
	go watch(ctx, t, dead)

	var job Job
	for r := link.Receive(nil); r != nil; r = link.Receive(nil) {
		var result any
		if job == nil {
			job, result, err = h.startJob(ctx, t, r)
		} else {
			result, err = job.Serve(ctx, r)
		}
		if r.File != nil {
			r.File.Close()
		}
		link.Reply(result, err)
	}
	var unheard error
	if job != nil {
		unheard = job.Finish(ctx)
	}
	return errors.Join(unheard, link.Close())
}

// startJob returns no job after a failure, or for a request that needs none.
func (h *Host) startJob(ctx context.Context, t *trainer.Trainer, r *wire.Request) (job Job, result any, err error) {
	switch args := r.Args.(type) {
	case *wire.OpenWriter:
		events := r.File
		r.File = nil
		job, result, err = writer.Open(ctx, t, args, writer.Surroundings{Events: events, Presences: &h.presences, Supervisor: h.Supervisor})
	case *wire.OpenReader:
		job, err = reader.Open(ctx, t, args)
	case *wire.Dial:
		job, err = psclient.Dial(ctx, t, args)
	case *wire.Attach:
		if h.Supervisor == nil {
			return nil, nil, r.Unexpected()
		}
		job, result = h.Supervisor.Attach()
	case *wire.CheckKeep:
		_, err = args.Keep.Policy()
	default:
		err = r.Unexpected()
	}
	if err != nil {
		return nil, nil, err
	}
	return job, result, nil
}

// patience is how long a job without a client goes on while no bytes move. The
// ranks that it waits for may have died too, and a restart waits for it.
const patience = time.Minute

// watch hangs up on a client that has died, and ends the work that it left stuck.
func watch(ctx context.Context, t *trainer.Trainer, dead <-chan struct{}) {
	select {
	case <-dead:
		t.HangUp()
	case <-t.Ended():
	}
	for rest := patience; rest > 0; rest = patience - t.IdleTime() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(rest):
		}
	}
	t.Abort(fmt.Errorf("%w, and no bytes have moved for %v", wire.ErrGone, patience))
}

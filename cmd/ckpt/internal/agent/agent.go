// Package agent saves and loads for one Python trainer, which starts it and holds
// the other end of its socket. Tensors pass through memory that both have mapped.
//
// The trainer sends one request at a time, and each gets one reply. messages.go
// and ps.go list them. The trainer may write to the memory only between the reply to
// "memory" and the end of the "save" that follows, so it cannot disturb a save in
// the background.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
)

// Config is what the agent takes from the command that runs it.
type Config struct {
	// Describe gives a checkpoint its form in replies.
	Describe func(checkpoint.Info) any
	// Logger hears what the trainer no longer can.
	Logger *slog.Logger
}

// An agent belongs to the goroutine that runs Serve.
type agent struct {
	Config
	link     *link
	memory   *memory
	progress progress
	// isLeaving keeps the save that tellOtherRanks fails from being an event.
	isLeaving atomic.Bool

	// abort gives up the saves, loads and waits, now and from then on.
	abort    context.CancelCauseFunc
	deadline *time.Timer

	store   checkpoint.Store
	saver   *checkpoint.Saver // nil for a reader
	ranks   checkpoint.Ranks
	closers []func() error
	// ps is set, in place of all those, for a parameter server's trainer.
	ps *psTrainer

	// pretrained is stored with every state.
	pretrained files
	// nextWatched is set once a reader has begun to watch.
	nextWatched func() (checkpoint.Info, error, bool)

	// released is closed once the last save no longer reads the memory.
	released <-chan struct{}
	// The last save that started is pending if it ran in the background, and saved
	// if it blocked and succeeded.
	pending *checkpoint.Pending
	saved   *checkpoint.Info
	// unheard are failures of saves that the Saver has reported, and the trainer is yet to get.
	unheard error
}

// Serve answers requests on socket until the trainer closes it or dies, and then
// finishes the saves that it was handed.
func Serve(ctx context.Context, socket *os.File, config Config) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	memory, err := newMemory()
	if err != nil {
		return err
	}
	defer memory.close()
	link, err := connect(socket, memory.file)
	if err != nil {
		return err
	}
	defer link.close()

	a := &agent{Config: config, link: link, memory: memory, abort: abort}
	go a.watchTrainer(ctx)
	for r := range link.requests {
		a.answer(ctx, r)
	}
	return errors.Join(link.readErr, a.finish(ctx))
}

func (a *agent) answer(ctx context.Context, r *request) {
	if r.Op == opFilled {
		return // from a save that has failed already
	}
	a.progress.reporting.Store(r.Progress)
	defer a.progress.reporting.Store(false)

	var result reply
	err := r.malformed
	if err == nil {
		result, err = a.dispatch(ctx, r)
	}
	a.link.reply(r, result, err)
}

func (a *agent) dispatch(ctx context.Context, r *request) (reply, error) {
	switch {
	case a.ps != nil:
		return a.ps.dispatch(r)
	case r.Op == opPSDial:
		return a.dialServers(ctx, r)
	case r.Op == opOpen:
		return a.open(ctx, r.Open)
	case a.store.FS == nil:
		return reply{}, usagef("%q came before a root was open", r.Op)
	case r.Op == opMemory:
		return a.lendMemory(ctx, r.Size)
	case r.Op == opReserve:
		return a.reserveMemory(ctx, r.Size)
	case r.Op == opLoad:
		return a.load(ctx, r)
	case r.Op == opWatch && a.saver == nil:
		return a.watch(ctx, r)
	case a.saver == nil:
		return reply{}, usagef("a reader takes no request %q", r.Op)
	case r.Op == opRollback:
		return a.load(ctx, r)
	case r.Op == opSave:
		return a.save(ctx, r)
	case r.Op == opWait:
		return a.waitForSaves(ctx)
	case r.Op == opDeadline:
		a.setDeadline(r.Grace.duration())
		return reply{}, nil
	case r.Op == opLag:
		return reply{Lag: newLag(a.saver.Lag())}, nil
	}
	return reply{}, usagef("unexpected request %q", r.Op)
}

// A usageError is a request that can never succeed.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

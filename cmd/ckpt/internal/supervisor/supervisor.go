// Package supervisor runs a trainer as a child process and keeps its
// checkpoints: it restores one before each start, and commits each folder that
// the child passes to [Declare].
package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/checkpoint"
)

// Options describe what to run, and how.
type Options struct {
	// Command is the child's program and arguments.
	Command []string
	// Env is added to the child's environment.
	Env []string
	// Stdin, Stdout and Stderr are the child's. A nil Stdin reads as empty.
	Stdin, Stdout, Stderr *os.File

	// Open makes this process the store's writer. Run closes the Saver.
	Open func(context.Context) (*checkpoint.Saver, error)
	// Rank and WorldSize are those of the Saver.
	Rank, WorldSize int
	// Merge restores all ranks' files into one folder, not only this rank's.
	Merge bool
	// Scratch is where restored checkpoints are put.
	Scratch string
	// Describe gives the JSON value by which a child knows a checkpoint.
	Describe func(checkpoint.Info) any

	// MaxRestarts bounds the restarts of a failed child. Backoff is the first
	// pause; it doubles until a child commits something.
	MaxRestarts int
	Backoff     time.Duration
	// Grace is how long a child that was asked to stop has before SIGKILL.
	Grace time.Duration

	Logger *slog.Logger
}

type supervisor struct {
	Options
	// stopping is cancelled, with a stopSignal as cause, when no further child
	// should start. Commits go on; only aborting cancels those.
	stopping, aborting context.Context
	// forward holds the signals meant for the child.
	forward chan syscall.Signal
}

type stopSignal struct{ syscall.Signal }

func (s stopSignal) Error() string { return s.String() }

// Run supervises the command until it succeeds, runs out of restarts or is
// stopped by a signal, and returns its last exit code. An error means that the
// child could not be started, or that its last checkpoint is not in the store.
//
// Run takes over the process's signals, and from then on ignores the end of ctx.
// The first of SIGTERM, SIGINT and SIGHUP starts the grace period; only a second
// SIGINT abandons a commit.
func Run(ctx context.Context, opts Options) (int, error) {
	// Check what can be checked first: opening the store fences its writer.
	if _, err := exec.LookPath(opts.Command[0]); err != nil {
		return 0, err
	}
	host, err := os.Hostname()
	if err != nil {
		return 0, err
	}
	// Locks need not reach across a shared filesystem, so each host sweeps its own.
	folder, err := newScratch(opts.Scratch, ".ckpt-scratch-"+host+"@")
	if err != nil {
		return 0, fmt.Errorf("make a scratch folder: %w", err)
	}
	defer folder.remove()
	opts.Scratch = folder.path

	s := &supervisor{Options: opts, forward: make(chan syscall.Signal, 16)}
	endWatch := s.watchSignals(ctx)
	defer endWatch()
	if err := ctx.Err(); err != nil {
		return 0, err
	}

	saver, err := s.Open(s.stopping)
	if err != nil {
		return s.startFailure(err)
	}
	context.AfterFunc(s.aborting, saver.Abort)
	defer saver.Close() // each attempt has reported the failures that matter
	return s.restartUntilDone(saver)
}

// watchSignals returns the function that ends the watch.
func (s *supervisor) watchSignals(ctx context.Context) func() {
	aborting, abort := context.WithCancel(context.WithoutCancel(ctx))
	stopping, stop := context.WithCancelCause(aborting)
	s.aborting, s.stopping = aborting, stopping

	signals := make(chan os.Signal, cap(s.forward))
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		for received := range signals {
			sig := received.(syscall.Signal)
			select {
			case s.forward <- sig:
			default:
			}
			// Schedulers may repeat SIGTERM. Only a person repeats SIGINT.
			if sig == syscall.SIGINT && errors.Is(context.Cause(stopping), stopSignal{sig}) {
				abort()
			}
			if isStop(sig) {
				stop(stopSignal{sig})
			}
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
		stop(nil)
		abort()
	}
}

func isStop(sig syscall.Signal) bool {
	return sig == syscall.SIGTERM || sig == syscall.SIGINT || sig == syscall.SIGHUP
}

// startFailure returns err, or the code of the stop signal that caused it.
func (s *supervisor) startFailure(err error) (int, error) {
	if sig, ok := errors.AsType[stopSignal](context.Cause(s.stopping)); ok {
		return signalCode(sig.Signal), nil
	}
	return 0, err
}

func (s *supervisor) restartUntilDone(saver *checkpoint.Saver) (int, error) {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.Multiplier, pauses.MaxInterval = s.Backoff, 2, max(s.Backoff, time.Minute)
	for restarts := 0; ; restarts++ {
		a := &attempt{supervisor: s, saver: saver, restarts: restarts}
		if err := cmp.Or(a.restore(), s.stopping.Err()); err != nil {
			return s.startFailure(err)
		}
		code, err := a.run()
		if err == nil {
			err = a.finishUploads(code)
		}
		if err != nil || code == 0 || restarts >= s.MaxRestarts || s.stopping.Err() != nil {
			return code, err
		}

		if a.saved != nil {
			pauses.Reset()
		}
		pause := pauses.NextBackOff()
		s.Logger.Warn("the child failed; restarting it", "code", code, "after", pause.Round(time.Millisecond),
			"restart", restarts+1, "of", s.MaxRestarts)
		select {
		case <-time.After(pause):
		case <-s.stopping.Done():
			return code, nil
		}
	}
}

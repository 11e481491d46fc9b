// Package supervise is `ckpt run`. It runs a trainer as a child process, restores a checkpoint
// before each start, and is the host of whatever the child saves. Without a root it only
// routes signals, restarts, and waits for what the child has left running.
package supervise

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
	"github.com/ckpt/ckpt/fs"
)

// Options describe what to run, and how.
type Options struct {
	// Command is the child's program and arguments.
	Command []string
	// Env is added to the child's environment.
	Env []string
	// Stdin, Stdout and Stderr are the child's. A nil Stdin reads as empty.
	Stdin, Stdout, Stderr *os.File
	// SignalGroup sends signals to the child's whole process group, and not only to
	// the trainer and the wrappers above it.
	SignalGroup bool
	// Watchdog is a command that calls [Watch] with its standard input and one
	// further argument.
	Watchdog []string

	// Open makes this process the store's writer, with Saving. Run closes the Saver.
	// If it is nil there is no root, and Saving, Merge and Scratch are not used.
	Open   func(context.Context, checkpoint.Options) (*checkpoint.Saver, error)
	Saving checkpoint.Options
	// Store takes the record of each start, for `ckpt report`. It may be nil.
	Store fs.FS
	// Merge restores all ranks' files into one folder, not only this rank's.
	Merge bool
	// Scratch is where restored checkpoints are put.
	Scratch string

	// MaxRestarts bounds the restarts of a failed child. Backoff is the first
	// pause; it doubles until a child commits something.
	MaxRestarts int
	Backoff     time.Duration
	// Grace is how long a child that was asked to stop has before SIGKILL. After a
	// stop signal it bounds commits and uploads too.
	Grace time.Duration

	Logger *slog.Logger
}

func (o *Options) hasRoot() bool { return o.Open != nil }

type supervisor struct {
	Options
	// stopping is cancelled, with a stopSignal as cause, when no further child
	// should start. Commits go on; only aborting cancels those.
	stopping, aborting context.Context
	// forward holds the signals meant for the child.
	forward chan syscall.Signal
	// saver is nil once a Python Saver has taken the root over, until the next attempt.
	saver *checkpoint.Saver
}

type stopSignal struct{ syscall.Signal }

func (s stopSignal) Error() string { return s.String() }

// The causes of aborting.
var (
	errGraceOver       = errors.New("the grace period is over")
	errSecondInterrupt = errors.New("interrupted twice")
)

// abortTime is how long Run waits for killed processes and cancelled storage calls.
const abortTime = time.Second

// Run supervises the command until it succeeds, runs out of restarts or is
// stopped by a signal, and returns its last exit code, or 75 if a trainer has said
// that it has saved and stopped. An error means that the child could not be started,
// or that its last checkpoint is not in the store.
//
// Run takes over the process's signals, and from then on ignores the end of ctx.
// The first of SIGTERM, SIGINT and SIGHUP starts the grace period. Its end, or a
// second SIGINT, kills the child and abandons commits and uploads. Run then returns
// within abortTime, and the process must exit: stuck work may be left running.
func Run(ctx context.Context, opts Options) (int, error) {
	// Check what can be checked first: opening the store fences its writer.
	if _, err := exec.LookPath(opts.Command[0]); err != nil {
		return 0, err
	}
	if opts.hasRoot() {
		folder, err := newHostScratch(opts.Scratch)
		if err != nil {
			return 0, fmt.Errorf("make a scratch folder: %w", err)
		}
		defer folder.remove()
		opts.Scratch = folder.path
	}

	s := &supervisor{Options: opts, forward: make(chan syscall.Signal, 16)}
	endWatch := s.watchSignals(ctx)
	defer endWatch()
	if err := ctx.Err(); err != nil {
		return 0, err
	}

	return s.runUnlessStuck()
}

type outcome struct {
	code int
	err  error
}

// runUnlessStuck gives up on work that does not heed aborting, such as a call to a
// dead mount, or the wait for a killed process that is stuck in one.
func (s *supervisor) runUnlessStuck() (int, error) {
	outcomes := make(chan outcome, 1)
	go s.openAndRun(outcomes)
	stuck := make(chan struct{})
	context.AfterFunc(s.aborting, func() {
		time.AfterFunc(abortTime, func() { close(stuck) })
	})

	last := outcome{code: signalCode(syscall.SIGKILL)}
	for {
		select {
		case o, more := <-outcomes:
			if !more {
				return last.code, last.err
			}
			last = o
		case <-stuck:
			s.Logger.Warn("leaving unfinished work behind; the last checkpoint may not be in the store", "reason", context.Cause(s.aborting))
			return last.code, last.err
		}
	}
}

// openAndRun sends the outcome once it is known, and closes the channel once the
// Saver is closed.
func (s *supervisor) openAndRun(outcomes chan<- outcome) {
	defer close(outcomes)
	defer s.closeSaver() //nolint:errcheck // each attempt has reported the failures that matter
	code, err := s.restartUntilDone()
	outcomes <- outcome{code, err}
}

// openSaver does nothing if the Saver is open: a restart must not take the root back from a newer job.
func (s *supervisor) openSaver() error {
	if s.saver != nil {
		return nil
	}
	options := s.Saving
	if options.Events != nil {
		// A load that does not fit is only how restore finds a Python state.
		options.Events = func(event checkpoint.Event) {
			if event.Kind != checkpoint.EventLoad || !errors.Is(event.Err, checkpoint.ErrIncompatible) {
				s.Saving.Events(event)
			}
		}
	}
	options.LeaveMemory = true // for a Saver in the child
	saver, err := s.Open(s.stopping, options)
	if err != nil {
		return err
	}
	context.AfterFunc(s.aborting, saver.Abort)
	s.saver = saver
	return nil
}

func (s *supervisor) closeSaver() error {
	saver := s.saver
	if saver == nil {
		return nil
	}
	s.saver = nil
	return saver.Close()
}

// watchSignals returns the function that ends the watch.
func (s *supervisor) watchSignals(ctx context.Context) func() {
	aborting, abort := context.WithCancelCause(context.WithoutCancel(ctx))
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
				abort(errSecondInterrupt)
			}
			if isStop(sig) && stopping.Err() == nil {
				stop(stopSignal{sig})
				time.AfterFunc(s.Grace, func() { abort(errGraceOver) })
			}
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
		stop(nil)
		abort(nil)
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

func (s *supervisor) restartUntilDone() (int, error) {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.Multiplier, pauses.MaxInterval = s.Backoff, 2, max(s.Backoff, time.Minute)
	for restarts := 0; ; restarts++ {
		a := &attempt{supervisor: s, keeper: newKeeper(s), restarts: restarts}
		if err := cmp.Or(a.prepare(), s.stopping.Err()); err != nil {
			return s.startFailure(err)
		}
		a.keeper.record = a.keeper.newRecord()
		code, err := a.run()
		a.keeper.record.end(code, s.stopping.Err() != nil, err == nil && s.saver != nil && !a.keeper.holdsState)
		if err == nil {
			err = a.keeper.finishUploads(code)
		}
		if err != nil || code == 0 || a.hasStopped || restarts >= s.MaxRestarts || s.stopping.Err() != nil {
			return code, err
		}

		if a.keeper.progressed {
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

package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// heldMessages bounds the pushes that wait for a barrier, in full-size messages
// for each trainer.
const heldMessages = 16

// A session is one server's part in one stretch of training between rollbacks.
type session struct {
	id      string
	opts    Options
	anySync bool

	// storage ends when the session is replaced. training ends then, or earlier:
	// an interrupted session refuses trainers, but can still be saved.
	storage, training context.Context
	cancel            context.CancelFunc
	interrupt         context.CancelCauseFunc

	barrier   *barrier
	heldBytes atomic.Int64
	isFenced  atomic.Bool // a save has found that

	saver *checkpoint.Saver
	save  atomic.Pointer[pendingSave] // the latest Capture
	// trainerParts is what the leader has for server 0's next Capture.
	trainerParts atomic.Pointer[[]checkpoint.Part]

	// savedPoints is what the last checkpoint holds of the trainers. It is guarded by leader.turn.
	savedPoints []resumePoint

	// wholeChange is held by the leader to capture, and for a change that a checkpoint must
	// hold on all servers or none. If such a change fails, torn forbids all further saves.
	wholeChange sync.Mutex
	torn        error

	mu            sync.Mutex
	lastCalls     map[string]*numberedCall // by client
	mailboxes     map[mailRoute]chan []byte
	uploads       map[uint32]*wire.State // by trainer, until its next arrival
	activity      []callActivity         // by trainer
	interruptedAt time.Time
}

// callActivity follows one trainer's numbered calls.
type callActivity struct {
	running int
	last    time.Time
}

func newSession(life context.Context, id string, opts Options) *session {
	s := &session{id: id, opts: opts, lastCalls: map[string]*numberedCall{}, mailboxes: map[mailRoute]chan []byte{}}
	s.anySync, s.uploads = opts.job().AnySync(), map[uint32]*wire.State{}
	s.activity = slices.Repeat([]callActivity{{last: time.Now()}}, opts.Trainers)
	s.storage, s.cancel = context.WithCancel(life)
	s.training, s.interrupt = context.WithCancelCause(s.storage)
	return s
}

// close abandons any save in progress, whose error has gone to its trainers.
func (s *session) close() {
	s.cancel()
	s.saver.Abort()
	_ = s.saver.Close()
}

// err says why trainers are refused, or is nil.
func (s *session) err() error {
	cause := context.Cause(s.training)
	if errors.Is(cause, context.Canceled) {
		return wire.Interrupted("server %d has left the session", s.opts.Index)
	}
	return cause
}

// A numberedCall is the latest call of one client.
type numberedCall struct {
	sequence uint64
	done     chan struct{}
	result   *wire.Result
	err      error
}

// runOnce runs fn unless it has run for this call, and returns its result. fn
// outlives a broken connection, so that the retry finds a whole result.
func (s *session) runOnce(ctx context.Context, call *wire.Call, fn func(*session) (*wire.Result, error)) (*wire.Result, error) {
	s.mu.Lock()
	last := s.lastCalls[call.Client]
	if last == nil || call.Sequence > last.sequence {
		next := &numberedCall{sequence: call.Sequence, done: make(chan struct{})}
		s.lastCalls[call.Client], last = next, next
		go func() {
			defer close(next.done)
			s.noteCall(call.Trainer, 1)
			defer s.noteCall(call.Trainer, -1)
			next.result, next.err = fn(s)
		}()
	}
	s.mu.Unlock()
	if call.Sequence < last.sequence {
		return nil, wire.Refuse(fmt.Errorf("call %d arrived after call %d", call.Sequence, last.sequence))
	}
	select {
	case <-last.done:
		return last.result, last.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *session) noteCall(trainer uint32, started int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.activity[trainer] = callActivity{s.activity[trainer].running + started, time.Now()}
}

// pushWithinLimit runs apply, unless t would hold on to more bytes than the session allows.
func (s *session) pushWithinLimit(t table, bytes int, apply func() error) error {
	if !isSync(t) {
		return apply()
	}
	limit := int64(heldMessages) * int64(s.opts.MaxMessageBytes) * int64(s.opts.Trainers)
	if s.heldBytes.Load()+int64(bytes) > limit {
		return fmt.Errorf("over %d bytes of pushes would be waiting for a barrier", limit)
	}
	err := apply()
	if err == nil {
		s.heldBytes.Add(int64(bytes))
	}
	return err
}

// interruptForTimeout interrupts the session because a wait has timed out. Going on is not
// safe: the same wait may have succeeded on another server.
func (s *session) interruptForTimeout(format string, args ...any) error {
	s.interrupt(wire.Interrupted("%s within %v", fmt.Sprintf(format, args...), s.opts.Timeout))
	return s.err()
}

func checkTrainer(trainer uint32, opts Options) error {
	if int(trainer) >= opts.Trainers {
		return wire.Refuse(fmt.Errorf("there is no trainer %d among %d", trainer, opts.Trainers))
	}
	return nil
}

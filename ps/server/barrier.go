package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A barrier divides a session into rounds. A round ends when every trainer has
// arrived or finished, and only then do sync tables change. So servers that have
// ended the same round hold one consistent state.
type barrier struct {
	session *session
	step    func() error // applies the held pushes

	mu    sync.Mutex
	round int64         // how many have ended
	ended chan struct{} // closed when the current round ends
	seats []seat        // by trainer
	// resumable means that the seats' resume points describe the end of the last round.
	resumable bool
	// holdAt, unless negative, ends no round after a resumable one that is at least holdAt.
	holdAt int64
}

// An arrival is what a trainer brings to a barrier.
type arrival struct {
	status     []byte      // empty at a plain barrier
	state      *wire.State // its own, on server 0
	withState  bool        // server 0 got that state
	lacksState bool        // it has one, and did not bring it
	finish     bool

	time      time.Time
	withdrawn chan struct{} // closed if another client takes the rank meanwhile
}

func (a *arrival) isResumable() bool { return len(a.status) > 0 && !a.lacksState }

func newBarrier(s *session, step func() error) *barrier {
	return &barrier{session: s, step: step, ended: make(chan struct{}), seats: make([]seat, s.opts.Trainers), resumable: true, holdAt: -1}
}

// awaitRound waits for the current round to end, and returns its number. A trainer
// that finishes does not wait.
func (b *barrier) awaitRound(call *wire.Call, a *arrival) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.seats[call.Trainer].admit(call, true); err != nil {
		return 0, err
	}
	return b.arrive(call.Trainer, a)
}

// arrive is awaitRound with b.mu held, which it releases while it waits.
func (b *barrier) arrive(trainer uint32, a *arrival) (int64, error) {
	round, ended, seat := b.round+1, b.ended, &b.seats[trainer]
	if seat.hasFinished() {
		return 0, errFinished(trainer)
	}
	if seat.arrived != nil {
		return 0, errTwoClients(trainer)
	}
	a.time, a.withdrawn = time.Now(), make(chan struct{})
	seat.arrived = a
	if a.finish && !b.session.anySync {
		seat.record(a) // its pushes are in the tables already
	}
	if err := b.endRoundIfComplete(); err != nil || a.finish {
		return round, err
	}

	b.mu.Unlock()
	select {
	case <-ended:
	case <-a.withdrawn:
	case <-b.session.training.Done():
	case <-time.After(b.session.opts.Timeout):
	}
	b.mu.Lock()
	switch {
	case b.round >= round:
		return round, nil
	case seat.arrived != a:
		return 0, errTakenOver(trainer)
	}
	return 0, b.session.interruptForTimeout("trainers %v did not reach the barrier", b.missingTrainers())
}

func errFinished(trainer uint32) error {
	return wire.Refuse(fmt.Errorf("trainer %d has finished", trainer))
}

func (b *barrier) missingTrainers() []uint32 {
	var missing []uint32
	for trainer := range b.seats {
		if b.seats[trainer].arrived == nil {
			missing = append(missing, uint32(trainer))
		}
	}
	return missing
}

// endRoundIfComplete ends the round if it can.
func (b *barrier) endRoundIfComplete() error {
	for i := range b.seats {
		if b.seats[i].arrived == nil {
			return nil
		}
	}
	if b.atRest() {
		return nil
	}
	if err := b.step(); err != nil {
		return err
	}
	b.resumable = true
	for i := range b.seats {
		b.resumable = b.resumable && b.seats[i].arrived.isResumable()
		b.seats[i].endRound()
	}
	b.round++
	close(b.ended)
	b.ended = make(chan struct{})
	return nil
}

func (b *barrier) atRest() bool { return b.holdAt >= 0 && b.round >= b.holdAt && b.resumable }

// holdAtNextResumable stops at the next resumable round, which may be the last one to have
// ended. It returns that last one.
func (b *barrier) holdAtNextResumable() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.holdAt = b.round
	return b.round
}

func (b *barrier) isHeld() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.holdAt >= 0
}

// release lifts the hold.
func (b *barrier) release() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.holdAt = -1
	if !slices.ContainsFunc(b.seats, func(s seat) bool { return s.arrived != s.passed }) {
		return nil // all have finished, and their last round has ended
	}
	return b.endRoundIfComplete()
}

func (b *barrier) allFinished() bool {
	for i := range b.seats {
		if !b.seats[i].hasFinished() {
			return false
		}
	}
	return true
}

// awaitRest moves the hold up to round, and waits to come to rest.
func (b *barrier) awaitRest(ctx context.Context, round int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.holdAt < 0 {
		return errors.New("the hold was lifted")
	}
	b.holdAt = max(b.holdAt, round)
	if !b.allFinished() || b.round < round {
		if err := b.endRoundIfComplete(); err != nil {
			return err
		}
	}
	for !b.atRest() {
		if ctx.Err() != nil || b.session.err() != nil {
			return errors.New("the trainers stopped between steps, where the tables match no status")
		}
		ended := b.ended
		b.mu.Unlock()
		select {
		case <-ended:
		case <-ctx.Done():
		case <-b.session.training.Done():
		}
		b.mu.Lock()
	}
	return nil
}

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

	mu       sync.Mutex
	round    int64          // how many have ended
	ended    chan struct{}  // closed when the current round ends
	arrivals map[int][]byte // with the status given, if any
	finished map[int][]byte // with the last status
	statuses [][]byte       // by trainer, as of the last round that each gave one
	// resumable means that statuses describes the end of the last round.
	resumable bool
	// holdAt, unless negative, ends no round after a resumable one that is at least holdAt.
	holdAt int64
}

func newBarrier(s *session, step func() error) *barrier {
	return &barrier{
		session:   s,
		step:      step,
		ended:     make(chan struct{}),
		arrivals:  map[int][]byte{},
		finished:  map[int][]byte{},
		statuses:  make([][]byte, s.opts.Trainers),
		resumable: true,
		holdAt:    -1,
	}
}

// awaitRound waits for the current round to end, and returns its number. A trainer
// that finishes does not wait.
func (b *barrier) awaitRound(trainer int, status []byte, finish bool) (int64, error) {
	b.mu.Lock()
	round, ended := b.round+1, b.ended
	err := b.recordArrival(trainer, status, finish)
	b.mu.Unlock()
	if err != nil || finish {
		return round, err
	}

	select {
	case <-ended:
	case <-b.session.training.Done():
	case <-time.After(b.session.opts.Timeout):
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.round >= round {
		return round, nil
	}
	return 0, b.session.interruptForTimeout("trainers %v did not reach the barrier", b.missingTrainers())
}

func (b *barrier) recordArrival(trainer int, status []byte, finish bool) error {
	if _, ok := b.finished[trainer]; ok {
		return wire.Refuse(fmt.Errorf("trainer %d has finished", trainer))
	}
	if _, ok := b.arrivals[trainer]; ok {
		return wire.Refuse(fmt.Errorf("two clients are trainer %d", trainer))
	}
	if finish {
		b.finished[trainer] = status
	} else {
		b.arrivals[trainer] = status
	}
	return b.endRoundIfComplete()
}

func (b *barrier) missingTrainers() []int {
	var missing []int
	for trainer := range b.statuses {
		_, arrived := b.arrivals[trainer]
		if _, finished := b.finished[trainer]; !arrived && !finished {
			missing = append(missing, trainer)
		}
	}
	return missing
}

// endRoundIfComplete ends the round if it can.
func (b *barrier) endRoundIfComplete() error {
	if len(b.arrivals)+len(b.finished) < len(b.statuses) || b.atRest() {
		return nil
	}
	if err := b.step(); err != nil {
		return err
	}
	b.resumable = true
	for _, given := range []map[int][]byte{b.arrivals, b.finished} {
		for trainer, status := range given {
			if len(status) == 0 {
				b.resumable = false
			} else {
				b.statuses[trainer] = status
			}
		}
	}
	clear(b.arrivals)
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

// awaitRest moves the hold up to round, and waits to come to rest.
func (b *barrier) awaitRest(ctx context.Context, round int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.holdAt = round
	if len(b.finished) < len(b.statuses) || b.round < round {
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

// lastRound returns the last round to have ended, and the trainers' statuses.
func (b *barrier) lastRound() (round int64, statuses [][]byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.round, slices.Clone(b.statuses)
}

// resumeFrom sets the statuses that the session begins with.
func (b *barrier) resumeFrom(statuses [][]byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	copy(b.statuses, statuses)
}

package server

import (
	"bytes"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A seat is one trainer's place in a session. It is guarded by barrier.mu.
type seat struct {
	arrived *arrival // at the current round; a finish stays for all later ones
	passed  *arrival // at the last round to have ended
	status  []byte   // the last that it gave
	point   resumePoint

	enlisted    bool   // it has loaded or trained
	owner       string // the client that rejoined last, if any did
	roundClient string // the client that has acted in this round
}

// A resumePoint is what a checkpoint holds of one trainer.
type resumePoint struct {
	status []byte
	state  *wire.State // nil if it has none, and on every server but 0
	// finished is set only for a trainer that has rejoined. No recovery waits for it.
	finished bool
	// isReported means that it came from a Report, and not from a barrier.
	isReported bool
}

func (p resumePoint) isSame(other resumePoint) bool {
	if !bytes.Equal(p.status, other.status) {
		return false
	}
	if p.state == nil || other.state == nil {
		return p.state == other.state
	}
	isSamePart := func(a, b *wire.StatePart) bool { return proto.Equal(a, b) }
	return slices.EqualFunc(p.state.Parts, other.state.Parts, isSamePart) && bytes.Equal(p.state.Data, other.state.Data)
}

func (s *seat) hasFinished() bool { return s.arrived != nil && s.arrived.finish }

// admit refuses a client that must not act as this trainer. An exclusive act, such as a
// sync push, is allowed to one client in each round.
func (s *seat) admit(call *wire.Call, exclusive bool) error {
	if s.owner != "" && s.owner != call.Client {
		return errTakenOver(call.Trainer)
	}
	if exclusive {
		if s.roundClient != "" && s.roundClient != call.Client {
			return errTwoClients(call.Trainer)
		}
		s.roundClient = call.Client
	}
	s.enlisted = true
	return nil
}

func errTwoClients(trainer uint32) error {
	return wire.Refuse(fmt.Errorf("two clients are trainer %d", trainer))
}

func errTakenOver(trainer uint32) error {
	return fmt.Errorf("another client has taken over as trainer %d: %w", trainer, checkpoint.ErrFenced)
}

// record moves the resume point only with a whole arrival, so that its status and its
// state are always of one moment.
func (s *seat) record(a *arrival) {
	if len(a.status) > 0 {
		s.status = a.status
	}
	if a.isResumable() {
		s.point = resumePoint{status: a.status, state: a.state, finished: a.finish && s.owner != ""}
	}
}

func (s *seat) endRound() {
	s.record(s.arrived)
	s.passed, s.roundClient = s.arrived, ""
	if !s.arrived.finish {
		s.arrived = nil
	}
}

func (b *barrier) admit(call *wire.Call, exclusive bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.seats[call.Trainer].admit(call, exclusive)
}

// report records where a trainer stands, outside any round.
func (b *barrier) report(call *wire.Call, a *arrival) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	seat := &b.seats[call.Trainer]
	if err := seat.admit(call, false); err != nil {
		return err
	}
	if seat.hasFinished() {
		return errFinished(call.Trainer)
	}
	seat.record(a)
	seat.point.isReported = true
	return nil
}

// takeOver gives a seat to a new client. From then on no round ends without that client.
func (b *barrier) takeOver(req *wire.TakeOverRequest) (*wire.TakeOverReply, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	seat := &b.seats[req.Call.Trainer]
	if seat.arrived != nil {
		close(seat.arrived.withdrawn)
	}
	seat.arrived, seat.point.finished = nil, false
	seat.enlisted, seat.owner, seat.roundClient = true, req.Call.Client, ""
	if req.Finished {
		seat.arrived = &arrival{finish: true, withdrawn: make(chan struct{})}
		seat.point.finished = true
	}
	if b.round < req.Round {
		if _, err := b.arrive(req.Call.Trainer, &arrival{status: req.Status, lacksState: req.LacksState}); err != nil {
			return nil, err
		}
	}
	reply := &wire.TakeOverReply{Round: b.round}
	if seat.passed != nil {
		// The state, if any, went to server 0 with the arrival, and is not passed on.
		reply.Status, reply.LacksState = seat.passed.status, seat.passed.lacksState || seat.passed.withState
	}
	return reply, nil
}

// lastRound returns the last round to have ended, and the last status that each trainer gave.
func (b *barrier) lastRound() (round int64, statuses [][]byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.seats {
		statuses = append(statuses, b.seats[i].status)
	}
	return b.round, statuses
}

// resumePoints returns the last round to have ended, and where each trainer would resume.
func (b *barrier) resumePoints() (round int64, points []resumePoint) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.seats {
		points = append(points, b.seats[i].point)
	}
	return b.round, points
}

func (b *barrier) resumePointOf(trainer uint32) resumePoint {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.seats[trainer].point
}

// resumeFrom sets where the session begins. If the trainers have gathered for it, none has finished.
func (b *barrier) resumeFrom(points []resumePoint, gathered bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, point := range points {
		point.finished = false
		b.seats[i].status, b.seats[i].point, b.seats[i].enlisted = point.status, point, gathered
	}
}

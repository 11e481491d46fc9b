package server

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/ps/internal/trainers"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// Server 0 keeps each trainer's own state in memory, and saves it beside the tables.

func (t tablesService) PutState(ctx context.Context, req *wire.StatePiece) (*wire.Result, error) {
	return t.member.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		if err := errors.Join(s.err(), s.barrier.admit(req.Call, false)); err != nil {
			return nil, err
		}
		return &wire.Result{}, wire.Refuse(s.addStatePiece(req, t.member.currentTables()))
	})
}

func (s *session) addStatePiece(piece *wire.StatePiece, all tables) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(piece.Parts) > 0 {
		size, err := wire.StateSize(piece.Parts, heldMessages*int64(s.opts.MaxMessageBytes))
		if err != nil {
			return fmt.Errorf("%w, which is %d times the message limit", err, heldMessages)
		}
		for _, part := range piece.Parts {
			name := trainers.StatePrefix(int(piece.Call.Trainer)) + part.Name
			if err := checkTableName(name); err != nil {
				return fmt.Errorf("part %.200q: %w", name, err)
			}
			if all[name] != nil {
				return fmt.Errorf("part %q has the name of a table", name)
			}
		}
		s.uploads[piece.Call.Trainer] = &wire.State{Parts: piece.Parts, Data: make([]byte, 0, size)}
	}
	state := s.uploads[piece.Call.Trainer]
	if state == nil || piece.Offset != int64(len(state.Data)) || len(piece.Data) > cap(state.Data)-len(state.Data) {
		return fmt.Errorf("%d bytes at %d do not continue a state", len(piece.Data), piece.Offset)
	}
	state.Data = append(state.Data, piece.Data...)
	return nil
}

// arrivalOf checks req, and on server 0 adds the state that the trainer has just sent.
func (s *session) arrivalOf(req *wire.BarrierRequest) (*arrival, error) {
	if _, err := decodeStatus(req.Status); err != nil {
		return nil, wire.Refuse(err)
	}
	a := &arrival{status: req.Status, withState: req.WithState, lacksState: req.LacksState, finish: req.Finish}
	if !req.WithState || s.opts.Index != 0 {
		return a, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a.state = s.uploads[req.Call.Trainer]
	delete(s.uploads, req.Call.Trainer)
	if a.state == nil || len(a.state.Data) < cap(a.state.Data) {
		return nil, wire.Refuse(errors.New("the trainer's state has not arrived whole"))
	}
	return a, nil
}

func (l *leader) GetState(_ context.Context, req *wire.StatePiece) (*wire.StatePiece, error) {
	s, err := l.self.sessionOf(req.Call)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(s.err(), s.barrier.admit(req.Call, false)); err != nil {
		return nil, err
	}
	state := s.barrier.resumePointOf(req.Call.Trainer).state
	if state == nil || req.Offset < 0 || req.Offset >= int64(len(state.Data)) {
		return nil, wire.Refuse(fmt.Errorf("trainer %d has no state at %d", req.Call.Trainer, req.Offset))
	}
	rest := state.Data[req.Offset:]
	return &wire.StatePiece{Offset: req.Offset, Data: rest[:min(len(rest), l.self.opts.job().PieceBytes())]}, nil
}

package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/trainers"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// ownState is what Track was given.
type ownState struct {
	parts []checkpoint.Part
	// initial holds the parts as they were then.
	initial checkpoint.Store
}

// Track makes parts this trainer's own state, such as its dense weights, optimizer and
// place in the data. They commit in the same checkpoints as the tables, and Load,
// LoadNumber and Rejoin restore them. Track with no parts ends that.
//
// It copies the parts as they are now, which is what a job with no checkpoint goes back to.
// They are captured again within Save, SaveAsync, Report and Finish, and within EndStep
// when the servers are waiting to save. They must not change during those calls.
func (c *Client) Track(ctx context.Context, parts ...checkpoint.Part) error {
	if len(parts) == 0 {
		c.own.Store(nil)
		return nil
	}
	initial, err := saveInMemory(ctx, parts)
	if err != nil {
		return err
	}
	c.own.Store(&ownState{slices.Clone(parts), initial})
	return nil
}

// saveInMemory passes parts through a Saver, so that they are captured and checked as in any save.
func saveInMemory(ctx context.Context, parts []checkpoint.Part) (checkpoint.Store, error) {
	store := checkpoint.Store{FS: memfs.NewBucket()}
	saver, err := checkpoint.Open(ctx, store.FS, checkpoint.Options{})
	if err != nil {
		return store, err
	}
	_, err = saver.SaveCheckpoint(ctx, trainstatus.Status{}, parts...)
	if err := errors.Join(err, saver.Close()); err != nil {
		return store, fmt.Errorf("capture the trainer's state: %w", err)
	}
	return store, nil
}

func (o *ownState) capture(ctx context.Context) (*wire.State, error) {
	store, err := saveInMemory(ctx, o.parts)
	if err != nil {
		return nil, err
	}
	saved, err := store.Inspect(ctx, checkpoint.Newest)
	if err != nil {
		return nil, err
	}
	return wire.ReadState(ctx, saved, "", saved.Parts())
}

// putState sends state to server 0, where the next arrival takes it.
func (ch *change) putState(ctx context.Context, state *wire.State) error {
	defer ch.applied.Store(false) // until then it has changed nothing
	for offset := 0; offset == 0 || offset < len(state.Data); offset += ch.job.PieceBytes() {
		piece := &wire.StatePiece{Offset: int64(offset), Data: state.Data[offset:min(offset+ch.job.PieceBytes(), len(state.Data))]}
		if offset == 0 {
			piece.Parts = state.Parts
		}
		_, err := ch.send(ctx, 0, wire.Tables_PutState_FullMethodName, func(call *wire.Call) any {
			piece.Call = call
			return piece
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// restoreOwnState brings the tracked parts to where this trainer resumes, all or none.
func (s *session) restoreOwnState(ctx context.Context, at Checkpoint, stored []*wire.StatePart) error {
	own := s.own.Load()
	if own == nil {
		return nil
	}
	store := own.initial
	if len(stored) > 0 {
		state, err := s.getState(ctx, stored)
		if err != nil {
			return err
		}
		parts, err := own.replaceDropped(ctx, state)
		if err != nil {
			return err
		}
		store, err = saveInMemory(ctx, parts)
		if err != nil {
			return err
		}
	} else if at.Status.Step > 0 || at.Status.Epoch > 0 {
		return incompatible.Errorf("checkpoint %d holds trainer %d at step %d with no state of its own", at.Number, s.opts.Trainer, at.Status.Step)
	}
	if _, err := store.Load(ctx, 1, own.parts...); err != nil {
		return fmt.Errorf("restore trainer %d from checkpoint %d: %w", s.opts.Trainer, at.Number, err)
	}
	return nil
}

// replaceDropped returns the parts of state, and those that a migration dropped as Track got them.
func (o *ownState) replaceDropped(ctx context.Context, state *wire.State) ([]checkpoint.Part, error) {
	initial, err := o.initial.Inspect(ctx, checkpoint.Newest)
	if err != nil {
		return nil, err
	}
	parts := state.Replay("")
	for i, part := range state.Parts {
		if part.Kind != trainers.DroppedKind || initial.Source(part.Name) == nil {
			continue
		}
		fresh, err := wire.ReadState(ctx, initial, "", []string{part.Name})
		if err != nil {
			return nil, err
		}
		parts[i] = fresh.Replay("")[0]
	}
	return parts, nil
}

func (s *session) getState(ctx context.Context, parts []*wire.StatePart) (*wire.State, error) {
	size, err := wire.StateSize(parts, math.MaxInt64)
	if err != nil {
		return nil, err
	}
	state := &wire.State{Parts: parts, Data: make([]byte, 0, size)}
	for int64(len(state.Data)) < size {
		err := s.retryWhileDown(ctx, 0, func() error {
			piece, err := s.leader.GetState(ctx, &wire.StatePiece{Call: s.callHeader(0), Offset: int64(len(state.Data))})
			state.Data = append(state.Data, piece.GetData()...)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return state, nil
}

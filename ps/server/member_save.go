package server

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (m *member) Capture(_ context.Context, req *wire.CaptureRequest) (*wire.Empty, error) {
	if len(req.Statuses) != m.opts.Trainers {
		return nil, wire.Refuse(fmt.Errorf("%d statuses for %d trainers", len(req.Statuses), m.opts.Trainers))
	}
	status, err := decodeStatus(req.Statuses[0])
	if err != nil {
		return nil, wire.Refuse(err)
	}
	return &wire.Empty{}, m.withTrainersExcluded(req.Session, func(s *session) error {
		parts := m.currentTables().parts()
		if own := s.trainerParts.Swap(nil); own != nil {
			parts = append(parts, *own...)
		}
		pending, err := s.saver.SaveCheckpointAsync(s.storage, status, parts...)
		if pending == nil {
			s.noteSaveError(err)
			return err
		}
		// Any error beside it is an earlier save's, which failed for its trainers too.
		s.save.Store(&pendingSave{pending, m.changes.Load()})
		return nil
	})
}

func (m *member) Commit(ctx context.Context, req *wire.CaptureRequest) (*wire.Checkpoint, error) {
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	save := s.save.Load()
	if save == nil {
		return nil, wire.Refuse(errors.New("nothing was captured"))
	}
	info, err := save.Wait(ctx)
	if err != nil {
		m.opts.Logger.Error("save failed", "error", err)
		s.noteSaveError(err)
		if s.storage.Err() != nil {
			err = s.err()
		}
		return nil, err
	}
	m.last.Store(&lastCheckpoint{info: info, changes: save.changes})
	m.opts.Logger.Info("saved", "checkpoint", info.Number, "step", info.Status.Step, "bytes", info.Bytes, "took", rounded(info.SaveTime))
	return &wire.Checkpoint{Number: info.Number}, nil
}

func (s *session) noteSaveError(err error) {
	if errors.Is(err, checkpoint.ErrFenced) {
		s.isFenced.Store(true)
	}
}

type pendingSave struct {
	*checkpoint.Pending
	changes int64 // member.changes at the capture
}

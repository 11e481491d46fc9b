package server

import (
	"context"
	"fmt"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) Export(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return l.self.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		l.turn.Lock()
		defer l.turn.Unlock()
		if err := checkMayExport(s); err != nil {
			return nil, err
		}
		_, statuses := s.barrier.lastRound()
		share := &wire.ExportShareRequest{Session: s.id, Launch: uuid.NewString(), Table: req.Table, Kind: req.ExportKind, Status: statuses[0]}
		result := &wire.Result{}
		err := l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) error {
			reply, err := m.ExportShare(ctx, share)
			if i == 0 {
				result.Number = reply.GetNumber()
			}
			return err
		})
		if err != nil {
			l.self.opts.Logger.Error("export failed", "kind", req.ExportKind, "error", err)
		} else {
			l.self.opts.Logger.Info("exported", "export", result.Number, "kind", req.ExportKind, "table", req.Table)
		}
		l.interruptAllIfLeft(err)
		return result, err
	})
}

// checkMayExport keeps from the replicas rows that the job has given up, or is about to.
func checkMayExport(s *session) error {
	if err := s.err(); err != nil {
		return err
	}
	if s.saver.IsFenced(s.storage) {
		return fmt.Errorf("the job's root has been rolled back, migrated or taken over: %w", checkpoint.ErrFenced)
	}
	return nil
}

package server

import (
	"context"
	"errors"
	"maps"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (m *member) ExportShare(ctx context.Context, req *wire.ExportShareRequest) (*wire.Checkpoint, error) {
	if m.opts.Exports == nil {
		return nil, wire.Refuse(errors.New("no root for exports is configured"))
	}
	status, err := decodeStatus(req.Status)
	if err != nil {
		return nil, wire.Refuse(err)
	}
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	var export *ps.Export
	err = m.withTables(s, func(all tables) error {
		sparse, err := findTable[*ps.SparseTable](all, req.Table)
		if err != nil {
			return err
		}
		export, err = sparse.Export(ps.ExportKind(req.Kind))
		return wire.Refuse(err)
	})
	if err != nil {
		return nil, err
	}
	defer export.Discard()

	// Exports are never pruned here: a consumer may still need any of them.
	opts := checkpoint.Options{Compress: m.opts.Checkpoints.Compress, Logger: m.opts.Logger}
	saver, err := checkpoint.Open(ctx, m.opts.Exports, m.rankOptions(opts, req.Launch))
	if err != nil {
		return nil, err
	}
	defer saver.Close()
	labels := map[string]string{"export": req.Kind}
	maps.Copy(labels, status.Labels)
	status.Labels = labels
	info, err := saver.SaveCheckpoint(ctx, status, checkpoint.Part{Name: req.Table, State: export})
	if err != nil {
		return nil, err
	}
	// After a rollback the delta scores belong to other state, and stay as they are.
	return &wire.Checkpoint{Number: info.Number}, m.withTables(s, func(tables) error {
		export.Commit()
		m.changes.Add(1)
		return nil
	})
}

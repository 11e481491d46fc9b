package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// statusPart holds every trainer's status. Server 0 saves it.
const statusPart = "trainer-statuses"

func (m *member) store() checkpoint.Store { return checkpoint.Store{FS: m.root, Logger: m.opts.Logger} }

// loadAtStartup reads this server's share without writing to the root.
func (m *member) loadAtStartup(ctx context.Context) error {
	all, err := newTables(m.opts)
	if err != nil {
		return err
	}
	m.tables.Store(&all)
	info, err := m.store().Load(ctx, checkpoint.Newest, all.parts()...)
	if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
		return err
	}
	m.markLoaded(info)
	return nil
}

func (m *member) markLoaded(info checkpoint.Info) {
	m.last.Store(&lastCheckpoint{info: info, changes: m.changes.Load(), loaded: true})
	if info.Number > 0 {
		m.opts.Logger.Info("restored", "checkpoint", info.Number, "step", info.Status.Step)
	}
}

// newestNumber returns the highest checkpoint number, or 0 if there is no checkpoint.
func (m *member) newestNumber(ctx context.Context) (int64, error) {
	infos, err := m.store().List(ctx)
	if err != nil || len(infos) == 0 {
		return 0, err
	}
	return infos[len(infos)-1].Number, nil
}

func (m *member) Restore(ctx context.Context, req *wire.RestoreRequest) (*wire.Checkpoint, error) {
	var info checkpoint.Info
	err := m.withTrainersExcluded(req.Session, func(s *session) (err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.storage, cancel)()

		all := m.currentTables()
		if req.Number != 0 {
			info, err = s.saver.LoadNumber(ctx, req.Number, all.parts()...)
		} else {
			info, err = s.saver.LoadCheckpoint(ctx, all.parts()...)
			if errors.Is(err, checkpoint.ErrNoCheckpoint) {
				all, err = newTables(m.opts)
			}
		}
		if err != nil {
			return err
		}
		m.tables.Store(&all)
		m.markLoaded(info)
		return nil
	})
	return &wire.Checkpoint{Number: info.Number}, err
}

// loadedStatuses returns each trainer's status in the checkpoint last loaded. A
// trainer with none of its own, in a job that has grown, gets the checkpoint's.
func (m *member) loadedStatuses(ctx context.Context) ([][]byte, error) {
	info := m.last.Load().info
	var saved []trainstatus.Status
	if info.Number > 0 {
		stored, err := m.store().Inspect(ctx, info.Number)
		if err != nil {
			return nil, err
		}
		if slices.Contains(stored.Parts(), statusPart) {
			if _, err := m.store().Load(ctx, info.Number, checkpoint.Part{Name: statusPart, State: checkpoint.JSON(&saved)}); err != nil {
				return nil, err
			}
		}
	}
	statuses := make([][]byte, m.opts.Trainers)
	for i := range statuses {
		status := info.Status
		if i < len(saved) {
			status = saved[i]
		}
		var err error
		statuses[i], err = json.Marshal(status)
		if err != nil {
			return nil, err
		}
	}
	return statuses, nil
}

func (m *member) Capture(_ context.Context, req *wire.CaptureRequest) (*wire.Empty, error) {
	if len(req.Statuses) != m.opts.Trainers {
		return nil, wire.Refuse(fmt.Errorf("%d statuses for %d trainers", len(req.Statuses), m.opts.Trainers))
	}
	statuses := make([]trainstatus.Status, len(req.Statuses))
	for i, encoded := range req.Statuses {
		var err error
		statuses[i], err = decodeStatus(encoded)
		if err != nil {
			return nil, wire.Refuse(err)
		}
	}
	return &wire.Empty{}, m.withTrainersExcluded(req.Session, func(s *session) error {
		parts := m.currentTables().parts()
		if m.opts.Index == 0 {
			parts = append(parts, checkpoint.Part{Name: statusPart, State: checkpoint.JSON(&statuses)})
		}
		pending, err := s.saver.SaveCheckpointAsync(s.storage, statuses[0], parts...)
		if pending == nil {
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
		if s.storage.Err() != nil {
			err = s.err()
		}
		return nil, err
	}
	m.last.Store(&lastCheckpoint{info: info, changes: save.changes})
	m.opts.Logger.Info("saved", "checkpoint", info.Number, "step", info.Status.Step)
	return &wire.Checkpoint{Number: info.Number}, nil
}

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

// decodeStatus reads a status from the wire, where none is empty.
func decodeStatus(encoded []byte) (status trainstatus.Status, err error) {
	if len(encoded) > 0 {
		err = json.Unmarshal(encoded, &status)
	}
	return status, err
}

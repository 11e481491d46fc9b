package server

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

func (m *member) store() checkpoint.Store { return checkpoint.Store{FS: m.root, Logger: m.opts.Logger} }

// loadAtStartup reads this server's share without writing to the root.
func (m *member) loadAtStartup(ctx context.Context) error {
	if err := m.resetTables(); err != nil {
		return err
	}
	info, err := m.store().Load(ctx, checkpoint.Newest, m.currentTables().parts()...)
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

// heldNumber returns the checkpoint that the tables hold unchanged, 0 if they are new, or else -1.
func (m *member) heldNumber(ctx context.Context) int64 {
	last := m.last.Load()
	if !last.loaded || m.hasUnsavedChanges() {
		return -1
	}
	if last.info.Number == 0 {
		return 0
	}
	// A root that was emptied or replaced since the load may have given the number to another.
	stored, err := m.store().Describe(ctx, last.info.Number)
	if err != nil || stored.UUID != last.info.UUID {
		return -1
	}
	return last.info.Number
}

// newestNumber returns the checkpoint that a load would try first, or 0 if there is none.
func (m *member) newestNumber(ctx context.Context) (int64, error) {
	infos, err := m.store().List(ctx)
	for _, info := range slices.Backward(infos) {
		if !info.Abandoned && !info.Health.Is(health.Diverged) {
			return info.Number, err
		}
	}
	return 0, err
}

func (m *member) Restore(ctx context.Context, req *wire.RestoreRequest) (*wire.Checkpoint, error) {
	var info checkpoint.Info
	err := m.withTrainersExcluded(req.Session, func(s *session) (err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.storage, cancel)()

		// A load in place that fails leaves tables that hold no checkpoint.
		last := *m.last.Load()
		last.loaded = false
		m.last.Store(&last)

		parts := m.partsToLoad()
		if req.Number != 0 {
			info, err = s.saver.LoadNumber(ctx, req.Number, parts...)
		} else {
			info, err = s.saver.LoadCheckpoint(ctx, parts...)
			if errors.Is(err, checkpoint.ErrNoCheckpoint) {
				err = m.resetTables()
			}
		}
		if err == nil {
			m.markLoaded(info)
		}
		return err
	})
	return &wire.Checkpoint{Number: info.Number}, err
}

func (m *member) resetTables() error {
	fresh, err := newTables(m.opts)
	if err != nil {
		return err
	}
	old := m.tables.Swap(&fresh)
	if old != nil {
		old.close()
	}
	return nil
}

// partsToLoad has the sparse tables load in place unless a second copy surely fits.
func (m *member) partsToLoad() []checkpoint.Part {
	parts := m.currentTables().parts()
	var held int64
	for _, stats := range m.currentTables().stats() {
		held += stats.Bytes
	}
	if held < freeMemory()/2 {
		return parts
	}
	m.opts.Logger.Info("loading in place, as a second copy of the tables may not fit")
	for i, part := range parts {
		if sparse, isSparse := part.State.(*ps.SparseTable); isSparse {
			parts[i].State = sparse.InPlace()
		}
	}
	return parts
}

// decodeStatus reads a status from the wire, where none is empty.
func decodeStatus(encoded []byte) (status trainstatus.Status, err error) {
	if len(encoded) > 0 {
		err = json.Unmarshal(encoded, &status)
	}
	return status, err
}

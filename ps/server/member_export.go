package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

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
	kinds, err := m.currentTables().kindsToExport(req)
	if err != nil {
		return nil, wire.Refuse(err)
	}
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}

	// Exports are never pruned here: a consumer may still need any of them.
	opts := checkpoint.Options{Compress: m.opts.Checkpoints.Compress, MaxChain: m.opts.Checkpoints.MaxChain, Logger: m.opts.Logger, AllowForeign: true}
	saver, err := checkpoint.Open(ctx, m.opts.Exports, m.rankOptions(opts, req.Launch))
	if err != nil {
		return nil, err
	}
	defer saver.Close()
	if err := m.fitToLastExport(ctx, kinds); err != nil {
		return nil, err
	}
	var version exportedVersion
	defer version.discard()
	if err := m.withTrainersExcluded(s.id, func(*session) error { return version.freeze(m.currentTables(), kinds) }); err != nil {
		return nil, err
	}

	labels := map[string]string{"export": req.Kind}
	maps.Copy(labels, status.Labels)
	status.Labels = labels
	info, err := saver.SaveCheckpoint(ctx, status, version.parts...)
	if err != nil {
		return nil, err
	}
	// After a rollback the delta scores belong to other state, and stay as they are.
	return &wire.Checkpoint{Number: info.Number}, m.withTables(s, func(tables) error {
		for _, export := range version.sparse {
			export.Commit()
		}
		m.changes.Add(1)
		return nil
	})
}

// kindsToExport returns the tables that req names. No name means all.
func (all tables) kindsToExport(req *wire.ExportShareRequest) (map[string]ps.ExportKind, error) {
	kind := ps.ExportKind(req.Kind)
	if kind != ps.BaseExport && kind != ps.DeltaExport {
		return nil, fmt.Errorf("export is %.100q, want %q or %q", kind, ps.BaseExport, ps.DeltaExport)
	}
	names := strings.Split(req.Table, ",")
	if req.Table == "" {
		names = slices.Collect(maps.Keys(all))
	}
	kinds := map[string]ps.ExportKind{}
	for _, name := range names {
		switch {
		case all[name] == nil:
			return nil, fmt.Errorf("there is no table %.100q", name)
		case isGeo(all[name]):
			return nil, fmt.Errorf("table %q is in geo mode, and has no scores to select rows by; name the tables to export", name)
		}
		kinds[name] = kind
	}
	return kinds, nil
}

func isGeo(t table) bool {
	sparse, isSparse := t.(*ps.SparseTable)
	return isSparse && sparse.Config().Mode == ps.Geo
}

// fitToLastExport makes the next version hold every table that is being served, and a
// base of each that is not.
func (m *member) fitToLastExport(ctx context.Context, kinds map[string]ps.ExportKind) error {
	all := m.currentTables()
	last, err := checkpoint.Store{FS: m.opts.Exports, Logger: m.opts.Logger}.Inspect(ctx, checkpoint.Newest)
	var served []string
	switch {
	case err == nil:
		served = last.Parts()
	case errors.Is(err, checkpoint.ErrCorrupt):
		served = slices.Collect(maps.Keys(all)) // there is no telling
	case !errors.Is(err, checkpoint.ErrNoCheckpoint):
		return err
	}
	for name, t := range all {
		switch isServed := slices.Contains(served, name); {
		case !isServed && kinds[name] != "":
			kinds[name] = ps.BaseExport
		case isServed && kinds[name] == "" && !isGeo(t):
			kinds[name] = ps.DeltaExport
		}
	}
	return nil
}

// An exportedVersion is several tables as they were at one moment.
type exportedVersion struct {
	parts  []checkpoint.Part
	sparse []*ps.Export
}

func (v *exportedVersion) freeze(all tables, kinds map[string]ps.ExportKind) error {
	for _, name := range slices.Sorted(maps.Keys(kinds)) {
		switch t := all[name].(type) {
		case *ps.DenseTable:
			v.parts = append(v.parts, checkpoint.Part{Name: name, State: t.Export()})
		case *ps.SparseTable:
			export, err := t.Export(kinds[name])
			if err != nil {
				return refuseFor(name, err)
			}
			v.parts, v.sparse = append(v.parts, checkpoint.Part{Name: name, State: export}), append(v.sparse, export)
		}
	}
	return nil
}

func (v *exportedVersion) discard() {
	for _, export := range v.sparse {
		export.Discard()
	}
}

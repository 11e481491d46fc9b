package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps/internal/kept"
)

// keepUnconfiguredTables runs on server 0 before a session's first save. The checkpoint
// that it begins from may be the last with a table that the job has been told to leave out.
func (m *member) keepUnconfiguredTables(ctx context.Context, number int64) error {
	if number == 0 {
		return nil
	}
	c, err := m.store().Inspect(ctx, number)
	if err != nil {
		return err
	}
	leftOut := slices.DeleteFunc(tableformat.TableNames(c), func(name string) bool { return m.currentTables()[name] != nil })
	if len(leftOut) > 0 {
		if err := kept.Keep(ctx, m.store(), c.Info, leftOut); err != nil {
			return fmt.Errorf("keep the last copy of the tables %q: %w", leftOut, err)
		}
	}
	if err := kept.ReleaseReturned(ctx, m.store(), func(name string) bool { return m.currentTables()[name] != nil }); err != nil {
		m.opts.Logger.Warn("a copy of a table stays pinned without need", "error", err)
	}
	infos, err := m.store().List(ctx)
	copies := kept.Copies(infos)
	for _, name := range slices.Sorted(maps.Keys(copies)) {
		if m.currentTables()[name] == nil {
			m.opts.Logger.Warn("a stored table is not configured; its last copy stays pinned until 'ckpt migrate --drop' lets it go", "table", name, "checkpoint", copies[name])
		}
	}
	return err
}

// suggestMigration names the way forward when a checkpoint does not fit the tables.
func suggestMigration(err error) error {
	if errors.Is(err, checkpoint.ErrIncompatible) {
		return fmt.Errorf("%w; if the tables were changed on purpose, 'ckpt migrate' writes a checkpoint that fits them", err)
	}
	return err
}

// Package kept holds on to the last copy of a table that a job no longer has.
//
// The checkpoint with that copy is pinned, and a label on it names the tables. So every
// prune spares it, and it is found again to warn of, to bring back or to drop.
package kept

import (
	"context"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
)

const (
	tablesLabel = "last-copy-of"
	// pinLabel is set if the pin is ours, and so is to go with the last of the tables.
	pinLabel = "pinned-for"
	ourPin   = "tables"
)

func tablesOf(info checkpoint.Info) []string {
	return strings.FieldsFunc(info.Status.Labels[tablesLabel], func(r rune) bool { return r == ',' })
}

// Keep records that the checkpoint holds the last copy of the tables. info must have its
// pin and annotations. It may be repeated.
func Keep(ctx context.Context, store checkpoint.Store, info checkpoint.Info, tables []string) error {
	all := slices.Compact(slices.Sorted(slices.Values(append(tablesOf(info), tables...))))
	labels := map[string]string{tablesLabel: strings.Join(all, ",")}
	if !info.Pinned {
		labels[pinLabel] = ourPin
	} else if slices.Equal(all, tablesOf(info)) {
		return nil
	}
	if _, err := store.Annotate(ctx, info.Number, nil, labels); err != nil {
		return err
	}
	return store.Pin(ctx, info.Number)
}

// Copies returns the newest of infos that keeps each table.
func Copies(infos []checkpoint.Info) map[string]int64 {
	numbers := map[string]int64{}
	for _, info := range infos {
		for _, table := range tablesOf(info) {
			if info.Pinned && !info.Abandoned {
				numbers[table] = info.Number
			}
		}
	}
	return numbers
}

// Release lets retention have every kept copy of the tables.
func Release(ctx context.Context, store checkpoint.Store, tables []string) error {
	if len(tables) == 0 {
		return nil
	}
	infos, err := store.List(ctx)
	if err != nil {
		return err
	}
	for _, info := range infos {
		left := slices.DeleteFunc(tablesOf(info), func(table string) bool { return slices.Contains(tables, table) })
		if len(left) == len(tablesOf(info)) {
			continue
		}
		if len(left) == 0 && info.Status.Labels[pinLabel] == ourPin {
			if err := store.Unpin(ctx, info.Number); err != nil {
				return err
			}
		}
		if _, err := store.Annotate(ctx, info.Number, nil, map[string]string{tablesLabel: strings.Join(left, ",")}); err != nil {
			return err
		}
	}
	return nil
}

// ReleaseReturned releases the tables that are configured again, once every later checkpoint
// holds them. Until then a rollback could make the kept copy the last again.
func ReleaseReturned(ctx context.Context, store checkpoint.Store, isConfigured func(table string) bool) error {
	infos, err := store.List(ctx)
	if err != nil {
		return err
	}
	var returned []string
	for table, number := range Copies(infos) {
		if !isConfigured(table) {
			continue
		}
		mayLack := func(info checkpoint.Info) bool {
			if info.Number <= number || info.Abandoned {
				return false
			}
			c, err := store.Inspect(ctx, info.Number)
			return err != nil || c.Source(table) == nil
		}
		if !slices.ContainsFunc(infos, mayLack) {
			returned = append(returned, table)
		}
	}
	return Release(ctx, store, returned)
}

package convert

import (
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
)

// A Python state stores a tied tensor under only the first of its paths, and a rank's own
// with a prefix. A selection by stored names alone would miss parts of a model.

var ownerPrefix = regexp.MustCompile(`^rank-\d+/`)

// addStatePaths does nothing unless values is that part of a Python state.
func addStatePaths(ctx context.Context, arrays []array, values *checkpoint.Source) error {
	pathsOf, err := readPathsByStoredName(ctx, values)
	if errors.Is(err, pystate.ErrOther) {
		return nil
	}
	if err != nil {
		return err
	}
	for i := range arrays {
		a := &arrays[i]
		owner := ownerPrefix.FindString(a.names[ownName])
		a.statePath = strings.TrimPrefix(a.names[ownName], owner)
		for _, path := range slices.Sorted(maps.Keys(pathsOf[a.names[ownName]])) {
			if _, isStoredName := pathsOf[owner+path]; !isStoredName {
				a.tiedPaths = append(a.tiedPaths, path)
			}
		}
	}
	return nil
}

func readPathsByStoredName(ctx context.Context, values *checkpoint.Source) (map[string]map[string]bool, error) {
	if values == nil {
		return nil, pystate.ErrOther
	}
	pathsOf := map[string]map[string]bool{}
	for _, share := range values.Shares {
		leaves, err := pystate.Read(ctx, share)
		if err != nil {
			return nil, err
		}
		for path, storedName := range leaves.Tensors {
			if pathsOf[storedName] == nil {
				pathsOf[storedName] = map[string]bool{}
			}
			pathsOf[storedName][path] = true
		}
	}
	return pathsOf, nil
}

// underEachPath returns a, and then a as it would be named after each of its tiedPaths.
func (a array) underEachPath() []array {
	all := []array{a}
	for _, path := range a.tiedPaths {
		tied := a
		tied.statePath = path
		for i, name := range a.names {
			tied.names[i] = strings.TrimSuffix(name, a.statePath) + path
		}
		all = append(all, tied)
	}
	return all
}

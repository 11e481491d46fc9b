package localdir

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// CheckPatterns refuses what is not a glob.
func CheckPatterns(patterns []string) error {
	for _, pattern := range patterns {
		if pattern == "" || !doublestar.ValidatePattern(pattern) {
			return fmt.Errorf("%q is not a pattern: %w", pattern, fs.ErrInvalid)
		}
	}
	return nil
}

// KeepMatching drops the files and folders that match no pattern, and returns those of others
// that do match one. Each pattern must match something in the tree.
func (t *Tree) KeepMatching(patterns []string, others []*chunk.File) ([]*chunk.File, error) {
	names := slices.Sorted(maps.Keys(t.files))
	for _, pattern := range patterns {
		if !slices.ContainsFunc(slices.Concat(names, t.dirs), func(name string) bool { return matches(pattern, name) }) {
			return nil, incompatible.Errorf("no file matches %q; its %d files start with %q", pattern, len(names), names[:min(5, len(names))])
		}
	}
	isUnwanted := func(name string) bool {
		return !slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, name) })
	}
	maps.DeleteFunc(t.files, func(name string, _ *chunk.File) bool { return isUnwanted(name) })
	t.dirs = slices.DeleteFunc(t.dirs, isUnwanted)
	return slices.DeleteFunc(others, func(file *chunk.File) bool { return isUnwanted(file.Name()) }), nil
}

// matches reports whether pattern matches name, or a folder above it.
func matches(pattern, name string) bool {
	pattern = strings.TrimSuffix(pattern, "/")
	if !strings.Contains(pattern, "/") {
		pattern = "**/" + pattern
	}
	pattern = strings.TrimPrefix(strings.TrimPrefix(pattern, "./"), "/")
	for ; name != "."; name = path.Dir(name) {
		if doublestar.MatchUnvalidated(pattern, name) {
			return true
		}
	}
	return false
}

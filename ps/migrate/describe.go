package migrate

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/ps"
)

func describeTable(stored *ps.Stored, changes []string) string {
	size := english.Plural(int(stored.Rows), "row", "")
	if stored.Dense != nil {
		size = english.Plural(int(stored.Rows), "weight", "")
	}
	return strings.Join(append([]string{size}, changes...), "; ")
}

func describeLength(what string, from, to int) (changes []string) {
	switch {
	case to > from:
		changes = append(changes, fmt.Sprintf("%s %d to %d: the last %d start fresh", what, from, to, to-from))
	case to < from:
		changes = append(changes, fmt.Sprintf("%s %d to %d: the last %d are cut off", what, from, to, from-to))
	}
	return changes
}

func describeDenseChanges(from, to ps.DenseConfig) []string {
	changes := describeLength("size", from.Size, to.Size)
	if optimizer := cmp.Or(to.Optimizer, ps.SGD); from.Optimizer != optimizer {
		changes = append(changes, fmt.Sprintf("optimizer %s to %s: its state is reset", from.Optimizer, optimizer))
	}
	return changes
}

// describeSparseChanges needs the defaults filled in.
func describeSparseChanges(from, to ps.SparseConfig) []string {
	changes := describeLength("dim", from.Dim, to.Dim)
	if (from.Mode == ps.Geo) != (to.Mode == ps.Geo) {
		return append(changes, fmt.Sprintf("mode %s to %s: only the embeddings are kept", from.Mode, to.Mode))
	}
	if to.Mode != ps.Geo && from.Weight.Kind != to.Weight.Kind {
		changes = append(changes, fmt.Sprintf("weight rule %s to %s: its state is reset", from.Weight.Kind, to.Weight.Kind))
	}
	if to.Mode != ps.Geo && from.Embedding.Kind != to.Embedding.Kind {
		changes = append(changes, fmt.Sprintf("embedding rule %s to %s: its state is reset", from.Embedding.Kind, to.Embedding.Kind))
	}
	return changes
}

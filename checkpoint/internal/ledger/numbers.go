package ledger

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// listNumbers returns the sorted numbers that folders in dir carry after prefix.
func (s Slots) listNumbers(ctx context.Context, dir, prefix string) ([]int64, error) {
	entries, err := s.tree.FS.List(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("list checkpoints in %s: %w", s.tree.FS, err)
	}
	return parseNumbers(slices.DeleteFunc(entries, func(entry fs.Entry) bool { return !entry.IsDir }), prefix), nil
}

func parseNumbers(entries []fs.Entry, prefix string) (numbers []int64) {
	for _, entry := range entries {
		text, hasPrefix := strings.CutPrefix(entry.Name, prefix)
		if n, ok := format.ParseNumber(text); ok && hasPrefix {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

func (s Slots) listClaims(ctx context.Context) ([]int64, error) {
	return s.listNumbers(ctx, format.ClaimsDir, "")
}

func (s Slots) listFolders(ctx context.Context) ([]int64, error) {
	return s.listNumbers(ctx, ".", format.CheckpointPrefix)
}

// numbersInUse holds two lists in ascending order.
type numbersInUse struct{ claims, folders []int64 }

func (u numbersInUse) highest() int64 { return max(last(u.claims), last(u.folders)) }

func union(a, b []int64) []int64 {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// listNumbersInUse lists claims first: a claim goes only after its folder has
// appeared, so no number slips between the two lists.
func (s Slots) listNumbersInUse(ctx context.Context) (numbersInUse, error) {
	claims, err := s.listClaims(ctx)
	if err != nil {
		return numbersInUse{}, err
	}
	folders, err := s.listFolders(ctx)
	return numbersInUse{claims, folders}, err
}

// listNumbersHeld leaves out a folder above the highest claim that holds only data.
// The writer of a root that has since been emptied leaves such folders in an object
// store, and they must not fence this root's writer.
func (s Slots) listNumbersHeld(ctx context.Context) (numbersInUse, error) {
	inUse, err := s.listNumbersInUse(ctx)
	for err == nil && !s.tree.HasRename() && len(inUse.claims) > 0 && last(inUse.folders) > last(inUse.claims) {
		slot, err := s.Read(ctx, last(inUse.folders))
		if err != nil || slot.isFinal() {
			return inUse, err
		}
		inUse.folders = inUse.folders[:len(inUse.folders)-1]
	}
	return inUse, err
}

func last(numbers []int64) int64 {
	if len(numbers) == 0 {
		return 0
	}
	return numbers[len(numbers)-1]
}

package convert

import (
	"cmp"
	"context"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
)

// compareValues names the plain values of a JSON part that differ. A change on a later rank
// is named only if the first rank does not have the same.
func (d *Diff) compareValues(ctx context.Context, part string, before, after *checkpoint.Source) error {
	isOnFirst := map[Change]bool{}
	for i := range max(shareCount(before), shareCount(after)) {
		old, oldRank, errBefore := valueTexts(ctx, part, before, i)
		current, rank, errAfter := valueTexts(ctx, part, after, i)
		if err := cmp.Or(errBefore, errAfter); err != nil {
			return err
		}
		for _, change := range compareText(old, current) {
			if i == 0 {
				isOnFirst[change] = true
			} else if isOnFirst[change] {
				continue
			} else {
				change.Name = fmt.Sprintf("rank-%d/%s", max(oldRank, rank), change.Name)
			}
			d.Values = append(d.Values, change)
		}
	}
	return nil
}

func shareCount(src *checkpoint.Source) int {
	if src == nil {
		return 0
	}
	return len(src.Shares)
}

// valueTexts reads share i, or the first if there are fewer, as a load on more ranks would.
func valueTexts(ctx context.Context, part string, src *checkpoint.Source, i int) (texts map[string]string, rank int, err error) {
	if src == nil {
		return nil, 0, nil
	}
	if i >= len(src.Shares) {
		i = 0
	}
	values, err := pystate.ReadValues(ctx, part, src.Shares[i])
	texts = make(map[string]string, len(values))
	for path, value := range values {
		texts[path] = pystate.Text(value)
	}
	return texts, src.Shares[i].Rank, err
}

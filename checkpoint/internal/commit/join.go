package commit

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A joined is rank 0's answer to the receipts: a result, or the ranks that must list their shards.
type joined[D any] struct {
	Result D
	Ask    format.NeedBlocks `json:",omitempty"`
}

// JoinReceipts has rank 0 make a manifest of the ranks' receipts, and run use on it.
//
// A rank with many shards sends only a summary. That is enough if all hold the same arrays as
// rank 0. Otherwise rank 0 asks a few for their lists, which takes one or two more rounds.
func JoinReceipts[D any](ctx context.Context, op *collective.Operation, rank int, receipt *format.Manifest, failed error, use func(*format.Manifest) (D, error)) (D, error) {
	var mine *format.Manifest
	if failed == nil {
		mine = receipt.Abridge(rank == 0)
	}
	var receipts []*format.Manifest // on rank 0
	for {
		answer, err := collective.Decide(ctx, op, mine, failed, func(sent []*format.Manifest) (answer joined[D], err error) {
			for i, earlier := range receipts {
				sent[i] = cmp.Or(sent[i], earlier)
			}
			receipts = sent
			m, err := mergeReceipts(receipts)
			if err == nil {
				answer.Result, err = use(m)
			} else if errors.As(err, &answer.Ask) {
				err = nil
			}
			return answer, err
		})
		if err != nil || len(answer.Ask) == 0 {
			return answer.Result, err
		}
		mine = nil
		if slices.Contains(answer.Ask, rank) {
			mine = receipt.Abridge(true)
		}
	}
}

func mergeReceipts(receipts []*format.Manifest) (*format.Manifest, error) {
	intents := make([]Intent, len(receipts))
	for rank, receipt := range receipts {
		intents[rank] = Intent{Number: receipt.Number, Step: receipt.Status.Step}
	}
	if err := checkSameSave(intents); err != nil {
		return nil, err
	}
	return format.Merge(receipts)
}

package checkpoint

import (
	"context"
	"errors"

	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// retention is a writer's pruning, which only rank 0 does, during one commit at a time. It
// stops if a number is in use above the one that the writer has claimed.
type retention struct {
	store  Store
	policy Policy
	writer *commit.Writer
	// known and memory spare a prune from reading what an earlier one has.
	known         map[int64]Info
	memory        ledger.Memory
	hasSweptTrash bool
	// isSuspended means that the last commit was of an empty folder. That is more likely
	// a mistake than a reason to delete good checkpoints.
	isSuspended bool
}

// AfterCommit implements [tier.Retention].
func (r *retention) AfterCommit(ctx context.Context, committed format.Summary) {
	if r.writer.Group.Rank != 0 {
		return
	}
	r.isSuspended = committed.IsEmptyFolder
	if r.isSuspended {
		r.store.logger().Warn("the folder holds no files, so no older checkpoint is pruned", "number", committed.Number)
	}
	if r.rules().keepsAll() {
		r.warn(committed.Number, r.sweepRecent(ctx, committed.Number))
	} else {
		r.MakeRoom(ctx, committed.Number)
	}
}

func (r *retention) rules() Policy {
	if r.isSuspended {
		return Policy{}
	}
	return r.policy
}

// MakeRoom implements [tier.Retention], with a full prune.
func (r *retention) MakeRoom(ctx context.Context, claimed int64) {
	if r.writer.Group.Rank == 0 {
		p := &pruner{store: r.store, ledger: ledger.New(r.writer.Ledger.Tree, &r.memory), policy: r.rules(), highest: claimed, known: r.known}
		_, err := p.prune(ctx)
		r.warn(claimed, err)
	}
}

// sweepRecent is all the prune that a writer without keep rules needs.
func (r *retention) sweepRecent(ctx context.Context, committed int64) error {
	census, err := ledger.TakeRecentCensus(ctx, r.writer.Ledger, committed)
	if err == nil && !r.hasSweptTrash {
		r.hasSweptTrash = true
		err = census.SweepTrash(ctx)
	}
	if err != nil {
		return err
	}
	return sweep(ctx, r.writer.Ledger, census)
}

func (r *retention) warn(claimed int64, err error) {
	if err != nil && !errors.Is(err, ErrFenced) {
		r.store.logger().Warn("the checkpoint is saved, but pruning failed", "number", claimed, "error", err)
	}
}

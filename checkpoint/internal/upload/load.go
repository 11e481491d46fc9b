package upload

import (
	"context"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// BeginLoad implements [tier.Tier]. A lone writer also loads the saves that are not uploaded yet.
func (u *uploader) BeginLoad(ctx context.Context, op *collective.Operation) (held tier.Holdings, err error) {
	held.Copies, err = u.cache.Folders(ctx)
	if u.writer.Group.WorldSize > 1 {
		held.Shortcut, held.Release = u.shareFetches, u.cache.RemoveFetches
		return held, u.finishCommonUploads(ctx, op, err)
	}
	if err == nil && u.Lag().Err == nil {
		err = u.Flush(ctx)
	}
	for _, up := range slices.Backward(u.waiting()) {
		held.Unstored = append(held.Unstored, up.entry.Receipt)
	}
	return held, err
}

// shareFetches fetches only once what other ranks on this host want too.
func (u *uploader) shareFetches(worldSize int) chunk.Shortcut {
	// A rank that gives up on a neighbour must have time left to read for itself.
	patience := u.writer.Group.Timeout / 10
	return u.cache.ShareFetches(worldSize == u.writer.Group.WorldSize, patience)
}

// finishCommonUploads fails unless the store has the newest save that all ranks have.
// A rank may need the others' files, so ranks cannot load from their caches alone.
func (u *uploader) finishCommonUploads(ctx context.Context, op *collective.Operation, failed error) error {
	newest, err := collective.Decide(ctx, op, u.offer(), failed, func(queues [][]waitingSave) (int64, error) {
		if common := commonSaves(queues); len(common) > 0 {
			return common[len(common)-1].Number, nil
		}
		return 0, nil
	})
	if err != nil || newest == 0 {
		return err
	}
	for _, up := range u.waiting() {
		if up.number() != newest {
			continue
		}
		err = up.AwaitTry(ctx)
		if isOver, failure := up.State(); err == nil && !isOver {
			err = fmt.Errorf("the newest save is not in the store yet: %v", failure) //nolint:errorlint // not a failure of the load's own
		}
	}
	return collective.Agree(ctx, op, err)
}

// BeginRollback implements [tier.Tier]. It waits for the uploads, so that the rollback can be undone.
func (u *uploader) BeginRollback(ctx context.Context) (tier.Holdings, error) {
	if err := u.waitUntilStopped(ctx); err != nil {
		return tier.Holdings{}, err
	}
	copies, _ := u.cache.Folders(ctx) // they only make the load faster
	return tier.Holdings{Copies: copies, RolledBack: u.recordCommit}, nil
}

// waitUntilStopped returns nil once no save is waiting and the goroutine has ended, or
// else why a try has failed.
func (u *uploader) waitUntilStopped(ctx context.Context) error {
	if err := u.Flush(ctx); err != nil {
		return err
	}
	if !u.isIdle() {
		return fmt.Errorf("the newest save is not in the store yet: %v", u.Lag().Err) //nolint:errorlint // not the caller's own failure
	}
	u.hurryUp()
	return u.waitUntil(ctx, func() bool { return !u.isRunning })
}

package upload

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/cache"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

// confirmTime is how long a rank waits to hear that the others have cached a save,
// beyond the time that it took itself.
const confirmTime = 5 * time.Second

// Admit implements [tier.Tier]. The cache takes every save.
func (u *uploader) Admit(ctx context.Context, base *commit.Save) (takes bool, err error) {
	err = u.waitForRoom(ctx)
	if err == nil && base != nil {
		u.endChainIfDamaged(ctx, base)
	}
	return true, err
}

// waitForRoom holds a save back while the cache is full of others that are being
// uploaded, but does not hold up training for an outage.
func (u *uploader) waitForRoom(ctx context.Context) error {
	size := u.kind.Size
	err := u.waitUntil(ctx, func() bool { return len(u.queue) < size || u.stall != nil })
	if err != nil || u.writer.Group.WorldSize == 1 {
		return err
	}
	// Another rank may lack any of the newer saves, so a rank can drop none by itself.
	limit := 4 * size
	if err := u.awaitTry(ctx, func() bool { return len(u.queue) < limit }); err != nil {
		return err
	}
	if len(u.waiting()) >= limit {
		return fmt.Errorf("the cache is full of %d saves that cannot be uploaded: %v", limit, u.Lag().Err) //nolint:errorlint // that failure is not this save's
	}
	return nil
}

// endChainIfDamaged looks for this rank's files of base, since a cached save is acknowledged before
// rank 0 gets to check them. It takes only a brief look, because an outage must not stop the save.
//
// It looks only for what base needs. An upload may be pruning the chain's other links.
func (u *uploader) endChainIfDamaged(ctx context.Context, base *commit.Save) {
	if base.Chain.HasEnded() || u.Lag().Err != nil {
		return
	}
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	receipts := base.Chain.StoredReceipts(u.withWaitingBases(base.Receipt.Number))
	if err := u.writer.Ledger.Objects.CheckOwn(ctx, receipts); errors.Is(err, format.ErrCorrupt) {
		u.logger.Warn("starting a new chain with a full checkpoint", "error", err)
		base.Chain.End()
	}
}

// Save implements [tier.Tier].
func (u *uploader) Save(ctx context.Context, save *commit.Save, captureErr error, write tier.Write) (tier.Upload, error) {
	start := time.Now()
	var entry cache.Entry
	err := captureErr
	if err == nil {
		entry, err = u.cache.Add(ctx, save.Receipt, u.newestStored(), write)
	}
	if unfit := u.confirmCached(ctx, save, err, confirmTime+time.Since(start)); err == nil && unfit != nil {
		u.cache.Remove(ctx, entry)
		err = unfit
	}
	if err != nil {
		return nil, err
	}
	up := &upload{transfer: transfer{entry: entry}, uploader: u, save: save}
	u.cache.Evict(context.WithoutCancel(ctx), u.enqueue(up))
	return up, nil
}

// confirmCached returns an error if the ranks' cached saves are known not to make a
// checkpoint. The cache is there for outages, so if the ranks cannot meet in time the
// save stands.
func (u *uploader) confirmCached(ctx context.Context, save *commit.Save, myErr error, timeout time.Duration) error {
	ctx, cancel := wait.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := commit.JoinReceipts(ctx, save.Op, u.writer.Group.Rank, save.Receipt, format.Unfit(myErr), func(m *format.Manifest) (struct{}, error) {
		_, err := m.Encode()
		return struct{}{}, err
	})
	if err == nil || errors.Is(err, format.ErrUnfit) || errors.Is(err, format.ErrFenced) {
		return err
	}
	save.Chain.End() // another rank may lack it, so nothing may build on it
	u.logger.Warn("a checkpoint is in this rank's cache, but the other ranks have not confirmed theirs", "number", save.Receipt.Number, "error", err)
	return nil
}

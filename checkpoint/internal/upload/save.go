package upload

import (
	"context"
	"errors"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/cache"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/wait"
)

// confirmTime is how long a rank waits to hear that the others have cached a save,
// beyond the time that it took itself. Rank 0 has a second more to tell them that it gave up.
const confirmTime = 4 * time.Second

// Admit implements [tier.Tier]. The cache takes every save.
func (u *uploader) Admit(ctx context.Context, save, base *commit.Save) (takes bool, err error) {
	if !save.IsLast {
		err = u.waitForRoom(ctx)
	}
	if err == nil && base != nil {
		u.endChainIfDamaged(ctx, base)
	}
	return true, err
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
	if unfit := u.confirmCached(ctx, save, err, time.Since(start)); err == nil && unfit != nil {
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
func (u *uploader) confirmCached(ctx context.Context, save *commit.Save, myErr error, took time.Duration) error {
	timeout := confirmTime + took
	if u.job.Clock.IsStopping() {
		timeout = confirmTime
	}
	limit, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	ctx, end := wait.WithLinger(limit)
	defer end()
	ofAllRanks, err := commit.JoinReceipts(ctx, save.Op, u.writer.Group.Rank, save.Receipt, format.Unfit(myErr), func(m *format.Manifest) (health.Report, error) {
		_, err := m.Encode()
		return m.Health, err
	})
	save.Health = save.Receipt.Health
	if err == nil {
		save.Health = ofAllRanks
	}
	isAnswered := err == nil || errors.Is(err, format.ErrUnfit) || errors.Is(err, format.ErrFenced)
	u.update(func() { u.isUnconfirmed = !isAnswered })
	if isAnswered {
		return err
	}
	save.Chain.End() // another rank may lack it, so nothing may build on it
	if myErr == nil {
		u.logger.Warn("a checkpoint is in this rank's cache, but the other ranks have not confirmed theirs", "number", save.Receipt.Number, "error", err)
	}
	return nil
}

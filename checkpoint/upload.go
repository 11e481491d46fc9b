package checkpoint

import (
	"context"
	"errors"
	"io"
	"path"
	"sync"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// With a cache, a save is written to local disk and acknowledged. The uploader then
// takes it through the same claim, write, publish and prune as save.go tells, as often
// as it takes. uploader.go holds the saves that wait for that.

// confirmTime is how long a rank waits to hear that the others have cached a save,
// beyond the time that it took itself.
const confirmTime = 5 * time.Second

func (s *Saver) saveToCache(ctx context.Context, p *Pending, c *capture, captureErr error) (Info, error) {
	u, start := s.uploader, time.Now()
	var entry tier.Entry
	err := captureErr
	if err == nil {
		entry, err = u.cache.Add(ctx, p.receipt, u.newestStored(), func(stage chunk.Folder) error {
			err := c.write(ctx, ledger.Ledger{FS: stage.FS}, stage.Dir, p.receipt)
			p.receipt.Timing = p.timing()
			return err
		})
	}
	if unfit := s.confirmCached(ctx, p, err, confirmTime+time.Since(start)); err == nil && unfit != nil {
		u.cache.Remove(ctx, entry)
		err = unfit
	}
	if err != nil {
		return Info{}, err
	}
	p.upload = &upload{transfer: transfer{cache: u.cache, entry: entry}, uploader: u, pending: p, isDelta: c.hasDelta}
	u.cache.Evict(context.WithoutCancel(ctx), u.enqueue(p.upload))
	info := s.store.describe(p.receipt)
	info.Uploading = true
	return info, nil
}

// confirmCached returns an error if the ranks' cached saves are known not to make a
// checkpoint. The cache is there for outages, so if the ranks cannot meet in time the
// save stands.
func (s *Saver) confirmCached(ctx context.Context, p *Pending, myErr error, timeout time.Duration) error {
	ctx, cancel := wait.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := joinReceipts(ctx, p.op, s.group.Rank, p.receipt, format.Unfit(myErr), func(m *format.Manifest) (struct{}, error) {
		_, err := m.Encode()
		return struct{}{}, err
	})
	if err == nil || errors.Is(err, format.ErrUnfit) || errors.Is(err, ErrFenced) {
		return err
	}
	p.chain.end() // another rank may lack it, so nothing may build on it
	s.store.logger().Warn("a checkpoint is in this rank's cache, but the other ranks have not confirmed theirs", "number", p.receipt.Number, "error", err)
	return nil
}

// tryUpload is one try at emptying the queue by one save. It returns the save that it
// worked on, or nil if it did not get as far as picking one.
func (s *Saver) tryUpload(ctx context.Context, u *uploader) (picked *upload, info Info, err error) {
	began := time.Now()
	defer func() {
		if picked == nil && err != nil {
			s.store.emit(newEvent(EventUpload, began, Info{}, err))
		}
	}()
	op, err := u.lane.BeginWithOthers(ctx)
	if err != nil {
		return nil, Info{}, err
	}
	plan, err := collective.Decide(ctx, op, u.offer(), nil, func(queues [][]tier.Waiting) (tier.Upload, error) {
		plan := tier.PlanUpload(queues)
		// Once a number is claimed, no lower one can be committed.
		next := u.pick(plan)
		if next == nil {
			return plan, nil
		}
		return plan, s.claimForUpload(ctx, next)
	})
	if err != nil {
		return nil, Info{}, err
	}
	picked = u.pick(plan)
	if picked == nil {
		return nil, Info{}, nil
	}
	info, err = s.commitFromCache(ctx, op, &picked.transfer, picked.entry.Receipt)
	return picked, info, err
}

func (s *Saver) claimForUpload(ctx context.Context, next *upload) error {
	number := next.entry.Receipt.Number
	if s.claimed == number {
		return nil
	}
	if err := s.claimThrough(ctx, number); err != nil {
		return err
	}
	next.cache.MarkClaimed(ctx, next.entry)
	return nil
}

// commitFromCache copies a cached save to the number in receipt, which is claimed.
func (s *Saver) commitFromCache(ctx context.Context, op *collective.Operation, t *transfer, receipt *format.Manifest) (Info, error) {
	began := time.Now()
	writeErr := t.copyTo(ctx, s.ledger, receipt)
	info, err := s.publishReceipts(ctx, op, receipt, writeErr, s.ledger.CheckAncestors)
	event := newEvent(EventUpload, began, info, err)
	event.Number, event.Step = receipt.Number, receipt.Status.Step
	s.store.emit(event)
	if err == nil {
		t.cache.MarkUploaded(ctx, t.entry)
		s.applyRetention(ctx, receipt.Number)
	}
	// The files of a failed try stay for the next. If there is no room, those of
	// earlier saves that were given up can go.
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		s.tidyUp(ctx, receipt.Number, s.prune)
	}
	return info, err
}

// isFinalFailure reports whether trying the upload of the same save again cannot help.
func isFinalFailure(err error) bool {
	isUnfit := errors.Is(err, format.ErrUnfit) || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrIncompatible)
	return isUnfit && !errors.Is(err, ErrFenced) && !errors.Is(err, ErrUnknownOutcome)
}

// A transfer copies one cached save to the store, in as many tries as it takes.
type transfer struct {
	cache *tier.Cache
	entry tier.Entry
	// copied holds the names that an earlier try finished. They are never written
	// again, since that try's manifest may yet appear.
	copied sync.Map
}

func (t *transfer) copyTo(ctx context.Context, to ledger.Ledger, receipt *format.Manifest) error {
	put := func(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
		name = path.Join(to.DataDir(receipt), name)
		if _, copied := t.copied.Load(name); copied {
			if exists, err := fs.Exists(ctx, to.FS, name); exists || err != nil {
				return err
			}
		}
		t.copied.Delete(name)
		err := to.CreatePrivate(ctx, name, size, write)
		if err == nil {
			t.copied.Store(name, true)
		}
		return err
	}
	return chunk.NewReader(nil).CopyObjects(ctx, receipt, t.cache.Folder(t.entry), put)
}

package upload

import (
	"context"
	"errors"
	"io"
	"path"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/cache"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// tryUpload is one try at emptying the queue by one save. It returns the save that it
// worked on, or nil if it did not get as far as picking one.
func (u *uploader) tryUpload(ctx context.Context) (picked *upload, summary format.Summary, err error) {
	began := time.Now()
	defer func() {
		if picked == nil && err != nil {
			u.job.OnUpload(began, format.Summary{}, err)
		}
	}()
	op, err := u.lane.BeginWithOthers(ctx)
	if err != nil {
		return nil, format.Summary{}, err
	}
	copying, overtake := context.WithCancelCause(ctx)
	defer overtake(nil)
	agreed, err := collective.Decide(ctx, op, u.offer(), nil, func(queues [][]waitingSave) (plan, error) {
		agreed := planUpload(queues)
		// Once a number is claimed, no lower one can be committed.
		next := u.pick(agreed, overtake)
		if next == nil {
			return agreed, nil
		}
		return agreed, u.claimForUpload(ctx, next)
	})
	if err != nil {
		return nil, format.Summary{}, err
	}
	picked = u.pick(agreed, overtake)
	if picked == nil {
		return nil, format.Summary{}, nil
	}
	summary, err = u.commitFromCache(ctx, op, picked.entry.Receipt, func() error {
		err := picked.copy(copying, picked.entry.Folder(), u.writer.Ledger, picked.entry.Receipt)
		if err == nil {
			err = u.writer.RecheckBases(copying, picked.save, picked.save.IsLast || u.job.Clock.IsStopping())
		}
		if err != nil && errors.Is(context.Cause(copying), format.ErrOvertaken) {
			return format.ErrOvertaken
		}
		return err
	})
	if err == nil {
		u.cache.MarkUploaded(ctx, picked.entry)
		u.job.Retention.AfterCommit(ctx, summary)
	}
	return picked, summary, err
}

func (u *uploader) claimForUpload(ctx context.Context, next *upload) error {
	number := next.entry.Receipt.Number
	if u.writer.Claimed() == number {
		return nil
	}
	if err := u.writer.ClaimThrough(ctx, number); err != nil {
		return err
	}
	next.entry.MarkClaimed(ctx)
	return nil
}

// commitFromCache commits a cached save under the number in receipt, which is claimed. write copies its files there.
func (u *uploader) commitFromCache(ctx context.Context, op *collective.Operation, receipt *format.Manifest, write func() error) (format.Summary, error) {
	began := time.Now()
	summary, err := u.writer.PublishReceipts(ctx, op, receipt, write(), u.writer.Ledger.Objects.CheckAncestors)
	summary.Number, summary.Status.Step = receipt.Number, receipt.Status.Step // also after a failure
	if !errors.Is(err, format.ErrOvertaken) {
		u.job.OnUpload(began, summary, err)
	}
	// The files of a failed try stay for the next. If there is no room, those of
	// earlier saves that were given up can go.
	if ledger.IsDiskFull(err) {
		u.job.Retention.MakeRoom(ctx, receipt.Number)
	}
	return summary, err
}

// isFinalFailure reports whether trying the upload of the same save again cannot help.
func isFinalFailure(err error) bool {
	isUnfit := errors.Is(err, format.ErrUnfit) || errors.Is(err, format.ErrCorrupt) || errors.Is(err, format.ErrIncompatible)
	return isUnfit && !errors.Is(err, format.ErrFenced) && !errors.Is(err, format.ErrUnknownOutcome)
}

// A transfer copies one cached save to the store, in as many tries as it takes.
type transfer struct {
	entry cache.Entry
	// copied holds the names that an earlier try finished. They are never written
	// again, since that try's manifest may yet appear.
	copied sync.Map
}

func (t *transfer) copy(ctx context.Context, from chunk.Folder, to ledger.Ledger, receipt *format.Manifest) error {
	put := func(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
		name = path.Join(to.DataDir(receipt), name)
		if _, copied := t.copied.Load(name); copied {
			if exists, err := fs.Exists(ctx, to.Tree.FS, name); exists || err != nil {
				return err
			}
		}
		t.copied.Delete(name)
		err := to.Tree.CreatePrivate(ctx, name, size, write)
		if err == nil {
			t.copied.Store(name, true)
		}
		return err
	}
	return chunk.NewReader(nil, nil).CopyObjects(ctx, receipt, from, put)
}

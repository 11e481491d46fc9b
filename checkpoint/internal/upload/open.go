package upload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/cache"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// Kind is the [tier.Kind] of the cache.
type Kind struct {
	// Dir and Size are checkpoint's CacheDir and CacheSize.
	Dir  string
	Size int
	// Disk opens a local folder. The default is fs.Local.
	Disk func(dir string) fs.DirFS
}

func (Kind) String() string { return "a cache" }

func (k Kind) disk(dir string) fs.DirFS {
	if k.Disk != nil {
		return k.Disk(dir)
	}
	return fs.Local(dir)
}

// Check implements [tier.Kind].
func (k Kind) Check(ctx context.Context) (isUsed bool, err error) {
	if k.Dir == "" {
		return false, nil
	}
	return true, cache.Check(ctx, k.disk(k.Dir))
}

// Open implements [tier.Kind]. It uploads what the last writer left in the cache.
func (k Kind) Open(ctx context.Context, job tier.Job) (_ tier.Tier, lost []string, _ error) {
	w := job.Writer
	options := cache.Options{Dir: k.Dir, Rank: w.Group.Rank, Size: k.Size, Logger: w.Group.Logger, Disk: k.disk}
	folder, left, err := cache.Open(ctx, options, w.Ledger, w.Owner)
	u := &uploader{
		kind: k, job: job, writer: w, logger: w.Group.Logger, cache: folder, lane: w.Group.NewLane("uploads"),
		hurry: make(chan struct{}, 1), changed: make(chan struct{}),
	}
	var restart *cache.Restart // on rank 0
	plan, err := collective.Decide(ctx, w.BeginCall(), left.Offer(), err, func(offers []cache.Offer) (_ cache.Recovery, err error) {
		restart, err = cache.ReadRestart(ctx, w.Ledger, w.Owner, left, offers)
		if err != nil {
			return cache.Recovery{}, err
		}
		return restart.PlanRecovery(), nil
	})
	if err != nil {
		return nil, nil, err
	}
	recovered, err := u.recoverSaves(ctx, plan, left.Entries)
	if err != nil {
		return nil, nil, err
	}
	u.stored.UUID = cmp.Or(recovered, plan.Newest)
	u.note = ledger.CacheNote{Writer: w.Owner.Writer, Opened: w.Owner.Opened, First: w.Next()}
	lost, err = collective.Decide(ctx, w.BeginCall(), struct{}{}, nil, func([]struct{}) ([]string, error) {
		lost, err := recordVerdicts(ctx, w.Ledger, restart.Judge(recovered))
		if err != nil {
			return nil, err
		}
		return lost, u.leaveNote(ctx)
	})
	return u, lost, err
}

// leaveNote tells later writers to look for this one's cache. A successor claims and then
// reads the notes, so either it sees the note or this call fails with ErrFenced.
func (u *uploader) leaveNote(ctx context.Context) error {
	root := u.writer.Ledger
	if err := root.Notes.Add(ctx, u.note); err != nil {
		return err
	}
	_, err := root.CheckOwner(ctx, u.writer.Owner)
	if errors.Is(err, format.ErrFenced) {
		_ = root.Notes.Remove(ctx, u.note) // or a later writer may warn for nothing
	}
	return err
}

// recoverSaves uploads the planned saves under new numbers, and returns the UUID of
// the last that it committed.
func (u *uploader) recoverSaves(ctx context.Context, plan cache.Recovery, entries []cache.Entry) (recovered string, err error) {
	numbers := map[string]int64{}
	maps.Copy(numbers, plan.Numbers)
	var committed []cache.Entry
	for _, e := range entries {
		if !slices.Contains(plan.UUIDs, e.Receipt.UUID) {
			continue
		}
		// An ancestor that no recovery has moved is where it was.
		for _, a := range e.Receipt.Ancestors {
			numbers[a.UUID] = cmp.Or(numbers[a.UUID], a.Number)
		}
		receipt, err := e.Receipt.Renumber(u.writer.Next(), numbers)
		u.writer.Advance()
		op := u.writer.BeginCall()
		err = u.writer.AgreeAndClaim(ctx, op, commit.Intent{Number: receipt.Number, Step: receipt.Status.Step}, err)
		var summary format.Summary
		if err == nil {
			e.MarkRenumbered(ctx, receipt.Number)
			summary, err = u.commitFromCache(ctx, op, receipt, func() error {
				return new(transfer).copy(ctx, e.Folder(), u.writer.Ledger, receipt)
			})
		}
		if isFinalFailure(err) {
			u.logger.Warn("a cached checkpoint cannot be recovered", "step", receipt.Status.Step, "error", err)
			continue
		}
		if err != nil {
			return "", fmt.Errorf("upload the cached checkpoint of step %d: %w", receipt.Status.Step, err)
		}
		u.job.Retention.AfterCommit(ctx, summary)
		numbers[receipt.UUID], recovered = receipt.Number, receipt.UUID
		committed = append(committed, e)
	}
	// The mark lets a full disk free an entry. Until now a restart would have needed
	// that entry's old number, to tell which saves come after it.
	for _, e := range slices.Backward(committed) {
		u.cache.MarkUploaded(ctx, e)
	}
	return recovered, nil
}

// GiveUp implements [tier.Kind].
func (Kind) GiveUp(ctx context.Context, root ledger.Ledger, owner ledger.Owner) (lost []string, err error) {
	restart, err := cache.ReadRestart(ctx, root, owner, cache.Leftovers{}, nil)
	if err != nil {
		return nil, err
	}
	return recordVerdicts(ctx, root, restart.Judge(""))
}

// MayHoldNewerSaves reports whether a cache may hold saves that the store lacks, and that have not been given up.
// It writes nothing.
func MayHoldNewerSaves(ctx context.Context, root ledger.Ledger) (bool, error) {
	restart, err := cache.ReadRestart(ctx, root, ledger.Owner{Opened: math.MaxInt64}, cache.Leftovers{}, nil)
	return err == nil && slices.ContainsFunc(restart.Judge(""), func(v cache.Verdict) bool { return v.Loss != "" && !v.Note.Lost }), err
}

// ForgetOvertaken removes the notes of the writers after whom another has committed. It comes before
// the removal of that commit, which would otherwise bring their saves back.
func ForgetOvertaken(ctx context.Context, root ledger.Ledger, owner ledger.Owner) error {
	restart, err := cache.ReadRestart(ctx, root, owner, cache.Leftovers{}, nil)
	if err == nil {
		_, err = recordVerdicts(ctx, root, slices.DeleteFunc(restart.Judge(""), func(v cache.Verdict) bool { return v.Loss != "" }))
	}
	return err
}

// recordVerdicts keeps the note of each writer whose saves are lost, so that every
// restart is told until a newer checkpoint is committed.
func recordVerdicts(ctx context.Context, root ledger.Ledger, verdicts []cache.Verdict) (lost []string, err error) {
	for _, v := range verdicts {
		switch {
		case v.Loss == "":
			err = root.Notes.Remove(ctx, v.Note)
		case v.Note.Writer == "":
			lost = append(lost, v.Loss)
		default:
			lost = append(lost, v.Loss)
			err = root.Notes.MarkLost(ctx, v.Note)
		}
		// Another user's note must not keep a job from starting.
		if err != nil && !errors.Is(err, os.ErrPermission) {
			return nil, err
		}
	}
	return slices.Compact(lost), nil
}

// Close waits for the uploads to stop, and tells later writers if there is nothing to recover.
func (u *uploader) Close() {
	u.running.Wait()
	if u.writer.Group.Rank != 0 || u.Lag().Saves > 0 {
		return
	}
	ctx, cancel := wait.Briefly(context.Background())
	defer cancel()
	_ = u.writer.Ledger.Notes.Remove(ctx, u.note) // or the next writer may warn for nothing
}

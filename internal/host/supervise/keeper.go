package supervise

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/host"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/realpath"
)

// A keeper looks after the checkpoints of one attempt. It restores a folder and commits the
// child's folders, until a Python Saver in the child takes the root over.
type keeper struct {
	*supervisor
	// fenced is closed once a commit has found a newer writer.
	fenced     chan struct{}
	closeFence func()

	// These are set by restore, and stay zero on a fresh start. If the checkpoint holds a
	// Python state, resumeDir does not exist.
	resumed    checkpoint.Info
	resumeDir  string
	holdsState bool
	record     *record

	// mu guards the supervisor's Saver and the fields below while the child runs.
	mu         sync.Mutex
	saved      *checkpoint.Pending // the last commit that the child was told is safe
	lastErr    error               // of the last commit
	progressed bool                // the child's last save is one to go on from
}

var errNotFolders = errors.New("this root holds the states of a Python ckpt.Saver, not folders; give this trainer a root of its own")

func newKeeper(s *supervisor) *keeper {
	k := &keeper{supervisor: s, fenced: make(chan struct{})}
	k.closeFence = sync.OnceFunc(func() { close(k.fenced) })
	return k
}

// restore fetches the newest good checkpoint. Only a store that answers, and is
// empty, gives a fresh start.
func (k *keeper) restore() error {
	dir := filepath.Join(k.Scratch, "resume")
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	info, err := k.saver.LoadCheckpoint(k.stopping, trainer.FolderPart(dir, k.Merge))
	if errors.Is(err, checkpoint.ErrIncompatible) {
		// A Saver loads its own state. Any other trainer must not take this for a first run.
		if state, notState := k.saver.LoadCheckpoint(k.stopping, trainer.ProbePart()); notState == nil {
			info, err = state, nil
			dir, k.holdsState = filepath.Join(k.Scratch, "no-folder-in-a-root-of-ckpt.Saver"), true
		}
	}
	switch {
	case errors.Is(err, checkpoint.ErrNoCheckpoint):
		k.Logger.Info("no checkpoint yet; starting fresh")
	case err != nil:
		return err
	default:
		k.resumed, k.resumeDir = info, dir
		k.Logger.Info("resuming", "checkpoint", info.Number, "step", info.Status.Step)
	}
	return nil
}

// Attach implements [host.Supervisor].
func (k *keeper) Attach() (host.Job, wire.Attached) {
	ranks := k.Saving.Ranks
	facts := wire.Attached{Rank: ranks.Rank, WorldSize: max(1, ranks.WorldSize), Launch: ranks.Launch, Merge: k.Merge}
	if k.holdsState {
		facts.Refusal = wire.NewFailure(wire.AsUsage(errNotFolders))
	} else if k.resumeDir != "" {
		facts.Resumed = new(wire.NewRecord(k.resumed))
	}
	return k, facts
}

// Serve implements [host.Job], for `ckpt done` and a Python Store.
func (k *keeper) Serve(_ context.Context, r *wire.Request) (any, error) {
	folder, isSave := r.Args.(*wire.SaveFolder)
	if !isSave {
		return nil, r.Unexpected()
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	began := time.Now()
	info, err := k.commit(folder)
	k.record.commit(folder.Status.Step, began, err == nil, info.Health)
	k.lastErr = err
	if errors.Is(err, checkpoint.ErrFenced) {
		k.closeFence()
	}
	if err != nil {
		k.Logger.Warn("commit failed", "step", folder.Status.Step, "error", err)
		return nil, err
	}
	return wire.Saved{Checkpoint: new(wire.NewRecord(info)), Uploading: info.Uploading}, nil
}

// Finish implements [host.Job]. The uploads go on, since the Saver is the supervisor's.
func (k *keeper) Finish(context.Context) error { return nil }

// commit returns once the folder is durable in the store or the Saver's cache.
func (k *keeper) commit(folder *wire.SaveFolder) (info checkpoint.Info, err error) {
	dir := string(folder.Folder)
	switch {
	case k.holdsState:
		return info, errNotFolders
	case k.saver == nil:
		return info, errors.New("a Python ckpt.Saver has taken this root over, so only that can save to it")
	case isWithin(k.Scratch, dir):
		return info, fmt.Errorf("%s holds the restored checkpoint too; save into a subfolder, or move it with --scratch", dir)
	}
	// An error beside a Pending is an earlier upload's, which this one supersedes.
	pending, err := k.saver.SaveCheckpointAsync(k.aborting, folder.Status, trainer.FolderPart(dir, false))
	if pending != nil {
		info, err = pending.WaitLocal(k.aborting)
	}
	if err == nil {
		k.saved, k.progressed = pending, !info.Health.Is(health.Diverged)
	}
	return info, err
}

// HandOver implements [host.Supervisor].
func (k *keeper) HandOver(options checkpoint.Options) (checkpoint.Options, error) {
	options, err := addFlags(options, k.Saving)
	if err != nil {
		return options, wire.AsUsage(err)
	}
	trainersEvents := options.Events
	options.Events = func(event checkpoint.Event) {
		trainersEvents(event)
		k.noteEvent(event, options.Ranks)
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	k.lastErr = nil
	return options, k.closeSaver()
}

// addFlags returns options that do all that either side has asked for.
func addFlags(options, flags checkpoint.Options) (_ checkpoint.Options, err error) {
	// The supervisor opens the root first. It would give up the saves in a cache that it
	// does not know, or that another number of ranks has filled.
	if options.CacheDir != "" && !isSameFolder(options.CacheDir, flags.CacheDir) {
		return options, fmt.Errorf("give ckpt run the Saver's cache too: --cache-dir %s", options.CacheDir)
	}
	ours, theirs := max(1, flags.Ranks.WorldSize), max(1, options.Ranks.WorldSize)
	if flags.CacheDir != "" && (ours != theirs || flags.Ranks.Rank != options.Ranks.Rank) {
		return options, fmt.Errorf("ckpt run is rank %d of %d, and the Saver rank %d of %d; with a cache, start one ckpt run for each rank",
			flags.Ranks.Rank, ours, options.Ranks.Rank, theirs)
	}
	options.CacheDir = flags.CacheDir
	options.Compress = options.Compress || flags.Compress
	options.Incremental = options.Incremental || flags.Incremental
	options.Ranks.Timeout = cmp.Or(options.Ranks.Timeout, flags.Ranks.Timeout)
	options.Keep, err = options.Keep.Union(flags.Keep)
	if err != nil {
		return options, fmt.Errorf("the Saver's keep rules do not go with those of ckpt run: %w", err)
	}
	return options, nil
}

func isSameFolder(a, b string) bool {
	realA, errA := realpath.Of(a)
	realB, errB := realpath.Of(b)
	return a != "" && b != "" && errA == nil && errB == nil && realA == realB
}

// noteEvent follows a Saver that has taken the root over.
func (k *keeper) noteEvent(event checkpoint.Event, ranks checkpoint.Ranks) {
	// Where one supervisor has several ranks below it, its metrics count a save once.
	if k.Saving.Events != nil && (ranks.Rank == 0 || ranks.WorldSize == k.Saving.Ranks.WorldSize) {
		k.Saving.Events(event)
	}
	if errors.Is(event.Err, checkpoint.ErrFenced) {
		k.noteFailure(event.Err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case event.Kind == checkpoint.EventSave && event.Err == nil:
		k.progressed = true
	case event.Kind == checkpoint.EventUnhealthy && errors.Is(event.Err, checkpoint.ErrDiverged):
		k.progressed = false // an exact resume is likely to diverge again
	}
}

func (k *keeper) noteFailure(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !errors.Is(k.lastErr, checkpoint.ErrFenced) {
		k.lastErr = err
	}
}

// finishUploads waits for the last upload. It fails if the child was fenced, or
// ended in the belief that a checkpoint is in the store which is not.
func (k *keeper) finishUploads(code int) error {
	if errors.Is(k.lastErr, checkpoint.ErrFenced) {
		return k.lastErr
	}
	if k.saved != nil {
		_, err := k.saved.Wait(k.aborting)
		if errors.Is(err, context.Canceled) && k.aborting.Err() != nil {
			err = context.Cause(k.aborting)
		}
		if err != nil {
			return fmt.Errorf("finish the last upload: %w", err)
		}
	}
	if code == 0 && k.lastErr != nil {
		return fmt.Errorf("the child succeeded, but its last commit failed: %w", k.lastErr)
	}
	return nil
}

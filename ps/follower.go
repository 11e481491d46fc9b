package ps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/health"
)

// damageRetry is how long a damaged version is left alone. It may be repaired meanwhile, or a
// copy of the root may still be arriving.
const damageRetry = time.Minute

// FollowerOptions configure a [Follower].
type FollowerOptions struct {
	// Place is this replica's share of every table. It need not match the job's servers.
	Place Place
	// Tables names those to hold. By default it is all that each version has.
	Tables []string
	// Disks gives sparse tables the Memory and the Disk of these settings. No other counts,
	// and a table without a Disk is held in memory.
	Disks map[string]SparseConfig
	// Interval is the pause between two looks at the root. The default is half a second.
	Interval time.Duration
	// Logger is told of each version, and of failures to follow. Nil discards them.
	Logger *slog.Logger
}

// A Follower holds a read-only copy of the tables in a root, and keeps it at the newest of
// the checkpoints or exports there. It never writes to the root, and holds no optimizer state.
//
// It reads only what has changed, and switches all tables to a new version at once. After a
// rollback, a gap or a full checkpoint it loads a second copy, and answers from the first
// meanwhile. If it cannot follow, it goes on answering from the version that it has.
//
// It also loads a second copy for a delta of over 1,048,576 changes or, with a disk, one that
// deletes rows or exceeds an eighth of the budget. It tries a damaged version again each
// minute, and goes back to an older one only after a rollback.
type Follower struct {
	store   checkpoint.Store
	options FollowerOptions
	stop    context.CancelFunc
	running sync.WaitGroup
	// damaged holds the UUIDs of the versions that are not worth reading again before retryAt.
	damaged map[string]error
	retryAt time.Time

	// switching is held for reading by Read, and for writing to change the version.
	switching sync.RWMutex
	version   *Version

	mu        sync.Mutex
	currentAt time.Time // when the version was last known to be the newest
	problem   error
}

// Follow loads the newest version in root, and follows it until Close. If the root has none
// yet, it waits for one.
func Follow(ctx context.Context, root fs.FS, options FollowerOptions) (*Follower, error) {
	options.Place = options.Place.withDefaults()
	options.Interval = cmp.Or(max(options.Interval, 0), 500*time.Millisecond)
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	if err := options.Place.validate(); err != nil {
		return nil, err
	}
	for name, config := range options.Disks {
		if err := cmp.Or(config.validateBudget(), config.checkDisk()); err != nil {
			return nil, fmt.Errorf("table %q: %w", name, err)
		}
	}
	f := &Follower{store: checkpoint.Store{FS: root, Logger: options.Logger}, options: options, version: new(Version), damaged: map[string]error{}}
	err := f.catchUp(ctx)
	if errors.Is(err, checkpoint.ErrNoCheckpoint) {
		options.Logger.Info("waiting for a first version", "root", root.String())
	}
	for errors.Is(err, checkpoint.ErrNoCheckpoint) && f.pause(ctx) {
		err = f.catchUp(ctx)
	}
	if f.version.Info.Number == 0 {
		return nil, fmt.Errorf("follow %s: %w", root, cmp.Or(context.Cause(ctx), err))
	}
	ctx, f.stop = context.WithCancel(context.WithoutCancel(ctx))
	f.running.Go(func() {
		for f.pause(ctx) {
			_ = f.catchUp(ctx) // Lag reports it
		}
	})
	return f, nil
}

func (f *Follower) pause(ctx context.Context) (goOn bool) {
	select {
	case <-time.After(f.options.Interval):
		return true
	case <-ctx.Done():
		return false
	}
}

// Read runs read on the current version, which stays as it is until read returns. A switch
// waits for that and holds up other readers, so read must be brief, and must not call Read.
func (f *Follower) Read(read func(*Version) error) error {
	f.switching.RLock()
	defer f.switching.RUnlock()
	if f.version == nil {
		return errors.New("the follower is closed")
	}
	return read(f.version)
}

// Lag returns how long ago the version was last known to be the newest, and what has kept
// the follower from the newest since, if anything. In good health it stays near the Interval.
func (f *Follower) Lag() (time.Duration, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Since(f.currentAt), f.problem
}

// Close stops following, and frees the tables.
func (f *Follower) Close() {
	f.stop()
	f.running.Wait()
	f.switching.Lock()
	defer f.switching.Unlock()
	if f.version != nil {
		f.version.releaseAllBut(new(Version))
		f.version = nil
	}
}

// catchUp moves to the newest version or, if that is damaged or has diverged, to the newest sound one.
func (f *Follower) catchUp(ctx context.Context) error {
	began := time.Now()
	if began.After(f.retryAt) {
		clear(f.damaged)
	}
	err := f.moveTo(ctx, checkpoint.Newest)
	if errors.Is(err, checkpoint.ErrCorrupt) || errors.Is(err, checkpoint.ErrDiverged) {
		err = errors.Join(err, f.fallBack(ctx))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil || f.currentAt.IsZero() {
		f.currentAt = began
	}
	isNews := err != nil && (f.problem == nil || f.problem.Error() != err.Error())
	if isNews && ctx.Err() == nil && f.version.Info.Number != 0 {
		f.options.Logger.Warn("cannot follow; answering from an older version", "checkpoint", f.version.Info.Number, "error", err)
	}
	f.problem = err
	return err
}

// fallBack goes behind the version being served only if a rollback has abandoned that. What is
// left in a pruned root may be a pinned checkpoint of long ago.
func (f *Follower) fallBack(ctx context.Context) error {
	infos, err := f.store.List(ctx)
	served := f.version.Info
	isAbandoned := slices.ContainsFunc(infos, func(info checkpoint.Info) bool { return info.Number == served.Number && info.Abandoned })
	for _, info := range slices.Backward(infos) {
		if info.Number < served.Number && !isAbandoned {
			break
		}
		if info.Abandoned || info.Problem != nil || info.Health.Is(health.Diverged) {
			continue
		}
		if err := f.moveTo(ctx, info.Number); !errors.Is(err, checkpoint.ErrCorrupt) {
			return err
		}
	}
	return err
}

func (f *Follower) moveTo(ctx context.Context, number int64) error {
	// Opening a chain reads all its manifests, so first see whether there is anything new.
	if newest, err := f.store.Describe(ctx, number); err != nil || newest.UUID == f.version.Info.UUID || f.damaged[newest.UUID] != nil {
		return cmp.Or(err, f.damaged[newest.UUID])
	}
	began := time.Now()
	var tried string
	err := f.store.Read(ctx, number, func(c *checkpoint.Checkpoint) error {
		tried = c.Info.UUID
		if c.Info.Health.Is(health.Diverged) {
			return fmt.Errorf("%w in checkpoint %d: %v", checkpoint.ErrDiverged, c.Info.Number, c.Info.Health)
		}
		next, err := f.stageVersion(ctx, c)
		if err == nil {
			f.switchTo(next)
			f.options.Logger.Info("serving", "checkpoint", c.Info.Number, "step", c.Info.Status.Step, "reloaded", next.reloaded, "took", time.Since(began))
		}
		return err
	})
	if tried != "" && (errors.Is(err, checkpoint.ErrCorrupt) || errors.Is(err, checkpoint.ErrIncompatible) || errors.Is(err, checkpoint.ErrDiverged)) {
		f.damaged[tried], f.retryAt = err, time.Now().Add(damageRetry)
	}
	return err
}

func (f *Follower) switchTo(next *stagedVersion) {
	f.switching.Lock()
	next.applyChanges()
	previous := f.version
	f.version = &next.Version
	f.switching.Unlock()
	previous.releaseAllBut(f.version)
}

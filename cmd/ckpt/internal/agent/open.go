package agent

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
)

type openRequest struct {
	Root string `json:"root"`
	// Writer is nil for a reader.
	Writer *writerOptions `json:"writer"`
}

// writerOptions is checkpoint.Options as the trainer spells it.
type writerOptions struct {
	Keep        keepRules `json:"keep"`
	Rank        int       `json:"rank"`
	WorldSize   int       `json:"world_size"`
	Launch      string    `json:"launch"`
	Timeout     seconds   `json:"timeout"`
	Compress    bool      `json:"compress"`
	Incremental bool      `json:"incremental"`
	MaxChain    int       `json:"max_chain"`
	CacheDir    string    `json:"cache_dir"`
	CacheSize   int       `json:"cache_size"`
	// Presence is the trainer's presence file, if it could make one.
	Presence string `json:"presence"`
}

type keepRules struct {
	Last   int     `json:"last"`
	Best   int     `json:"best"`
	BestBy string  `json:"best_by"`
	Every  int64   `json:"every"`
	Within seconds `json:"within"`
}

func (k keepRules) policy() (checkpoint.Policy, error) {
	policy := checkpoint.Policy{Last: k.Last, Best: k.Best, Every: k.Every, Within: k.Within.duration()}
	if k.BestBy != "" {
		at := strings.LastIndex(k.BestBy, ":")
		direction := strings.ToLower(k.BestBy[at+1:])
		if at < 1 || direction != "min" && direction != "max" {
			return policy, usagef("write best_by as NAME:min or NAME:max, not %q", k.BestBy)
		}
		policy.BestBy, policy.Maximize = k.BestBy[:at], direction == "max"
	}
	if err := policy.Validate(); err != nil {
		return policy, usageError{err}
	}
	return policy, nil
}

func (a *agent) open(ctx context.Context, r openRequest) error {
	if a.store.FS != nil {
		return usagef("a root is open already")
	}
	fsys, closeFS, err := fsurl.Open(ctx, r.Root)
	if errors.Is(err, fs.ErrInvalid) {
		return usageError{err}
	}
	if err != nil {
		return err
	}
	a.closers = append(a.closers, closeFS)
	store := checkpoint.Store{FS: fsys, Logger: a.trainerLogger(), Progress: a.noteProgress}
	if r.Writer != nil {
		if err := a.becomeWriter(ctx, store, *r.Writer); err != nil {
			return err
		}
	}
	a.store = store
	return nil
}

func (a *agent) becomeWriter(ctx context.Context, store checkpoint.Store, w writerOptions) error {
	keep, err := w.Keep.policy()
	if err != nil {
		return err
	}
	a.ranks = checkpoint.Ranks{Rank: w.Rank, WorldSize: w.WorldSize, Launch: w.Launch, Timeout: cmp.Or(w.Timeout.duration(), 10*time.Minute)}
	if w.Presence != "" {
		leave, err := announce(w.Presence)
		if err != nil {
			return err
		}
		a.closers = append(a.closers, leave)
		waitForOrphans(ctx, w.Presence, a.ranks.Timeout, store.Logger)
	}
	saver, err := checkpoint.Open(ctx, store.FS, checkpoint.Options{
		Keep: keep, Ranks: a.ranks, Compress: w.Compress, Incremental: w.Incremental, MaxChain: w.MaxChain,
		CacheDir: w.CacheDir, CacheSize: w.CacheSize, Logger: store.Logger, Progress: store.Progress,
	})
	if err != nil {
		return err
	}
	a.saver = saver
	context.AfterFunc(ctx, saver.Abort)
	return nil
}

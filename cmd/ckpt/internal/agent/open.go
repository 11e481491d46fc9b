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
	// EventPipe is a descriptor that the agent has inherited, or 0.
	EventPipe     uintptr `json:"event_pipe"`
	MetricsListen string  `json:"metrics_listen"`
	Pretrained    files   `json:"pretrained"`
}

type keepRules struct {
	Last     int     `json:"last"`
	Best     int     `json:"best"`
	BestBy   string  `json:"best_by"`
	Every    int64   `json:"every"`
	Within   seconds `json:"within"`
	Unscored int     `json:"unscored"`
}

func (k keepRules) policy() (checkpoint.Policy, error) {
	policy := checkpoint.Policy{Last: k.Last, Best: k.Best, Every: k.Every, Within: k.Within.duration(), Unscored: k.Unscored}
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

func (a *agent) open(ctx context.Context, r openRequest) (result reply, err error) {
	if a.store.FS != nil {
		return reply{}, usagef("a root is open already")
	}
	fsys, closeFS, err := fsurl.Open(ctx, r.Root)
	if errors.Is(err, fs.ErrInvalid) {
		return reply{}, usageError{err}
	}
	if err != nil {
		return reply{}, err
	}
	a.closers = append(a.closers, closeFS)
	store := checkpoint.Store{FS: fsys, Logger: a.trainerLogger(), Progress: a.noteProgress}
	if r.Writer != nil {
		result, err = a.becomeWriter(ctx, store, *r.Writer)
		if err != nil {
			return reply{}, err
		}
	}
	a.store = store
	return result, nil
}

func (a *agent) becomeWriter(ctx context.Context, store checkpoint.Store, w writerOptions) (reply, error) {
	keep, err := w.Keep.policy()
	if err != nil {
		return reply{}, err
	}
	a.ranks = checkpoint.Ranks{Rank: w.Rank, WorldSize: w.WorldSize, Launch: w.Launch, Timeout: cmp.Or(w.Timeout.duration(), 10*time.Minute)}
	if w.Presence != "" {
		leave, err := announce(w.Presence)
		if err != nil {
			return reply{}, err
		}
		a.closers = append(a.closers, leave)
		waitForOrphans(ctx, w.Presence, a.ranks.Timeout, store.Logger)
	}
	// An orphan may have held the port until now. If another does, nobody is fenced.
	observe, address, err := a.startMonitoring(w)
	if err != nil {
		return reply{}, err
	}
	saver, err := checkpoint.Open(ctx, store.FS, checkpoint.Options{
		Keep: keep, Ranks: a.ranks, Compress: w.Compress, Incremental: w.Incremental, MaxChain: w.MaxChain,
		CacheDir: w.CacheDir, CacheSize: w.CacheSize, Logger: store.Logger, Progress: store.Progress, Events: observe,
	})
	if err != nil {
		return reply{}, err
	}
	a.saver, a.pretrained = saver, w.Pretrained
	context.AfterFunc(ctx, saver.Abort)
	return reply{MetricsAddress: address}, nil
}

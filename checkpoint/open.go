package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// Open makes the caller the writer of the root at fsys. From then on no earlier
// writer can commit. ctx bounds only this call.
func Open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	s, err := open(ctx, fsys, options.withDefaults())
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", fsys, err)
	}
	return s, nil
}

func open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	s := newSaver(ctx, fsys, options)
	if err := cmp.Or(s.group.Validate(), options.validate()); err != nil {
		return nil, err
	}
	ctx, end := s.store.begin(ctx)
	defer end()
	if err := checkNotACheckpoint(ctx, fsys); err != nil {
		return nil, err
	}

	hasCache := options.CacheDir != ""
	var cacheErr error
	if hasCache {
		cacheErr = s.cacheOptions().Check(ctx)
	}
	opening, err := collective.Join(ctx, s.group, hasCache, cacheErr, func(haveCaches []bool) (opening, error) {
		if i := slices.Index(haveCaches, !hasCache); i >= 0 {
			return opening{}, fmt.Errorf("either all ranks need a cache or none, but ranks 0 and %d differ", i)
		}
		return s.takeOverRoot(ctx)
	})
	if err != nil {
		return nil, err
	}
	s.become(opening)
	losses := opening.Value
	if hasCache {
		losses, err = s.openCache(ctx)
		if err != nil {
			return nil, err
		}
	}
	s.first = s.next
	for _, loss := range losses {
		s.store.logger().Warn(loss)
		s.inherited = append(s.inherited, errors.New(loss))
	}
	return s, nil
}

// checkNotACheckpoint refuses to make a checkpoint's folder a new root, in which
// training would start afresh.
func checkNotACheckpoint(ctx context.Context, fsys fs.FS) error {
	if !strings.HasPrefix(path.Base(fsys.String()), format.CheckpointPrefix) {
		return nil
	}
	dirs, files, err := fs.ListNames(ctx, fsys, ".")
	if slices.Contains(files, format.ManifestFile) && !slices.ContainsFunc(dirs, format.IsReserved) {
		return errors.New("it is one checkpoint; the root is the folder above it")
	}
	return err
}

func newSaver(ctx context.Context, fsys fs.FS, options Options) *Saver {
	store := Store{FS: fsys, Logger: options.Logger, Progress: options.Progress, Events: options.Events}
	ranks := options.Ranks
	s := &Saver{store: store, options: options, turn: semaphore.NewWeighted(1), mayAdopt: true, known: map[int64]Info{}}
	s.maxInlineBytes = format.MaxInlineBytes
	s.group = collective.Group{
		Rank: ranks.Rank, WorldSize: ranks.WorldSize, Launch: ranks.Launch, Timeout: ranks.Timeout,
		Ledger: store.ledger(), Logger: store.logger(),
	}
	s.background, s.abort = context.WithCancel(context.WithoutCancel(ctx))
	return s
}

// An opening's Value describes the cached saves of earlier writers that are lost.
type opening = collective.Opening[[]string]

// takeOverRoot runs on rank 0, once all ranks have joined.
func (s *Saver) takeOverRoot(ctx context.Context) (opening, error) {
	root, err := s.store.ledger().Establish(ctx)
	if err != nil {
		return opening{}, err
	}
	owner, err := root.Open(ctx, s.group.Launch)
	if err != nil || s.options.CacheDir != "" {
		return opening{Owner: owner, Root: root.Root}, err
	}
	losses, err := giveUpCachedSaves(ctx, root, owner)
	return opening{Owner: owner, Root: root.Root, Value: losses}, root.BlameFence(ctx, owner, err)
}

func (s *Saver) become(o opening) {
	s.ledger = ledger.Ledger{FS: s.store.FS, Root: o.Root}
	s.group.Ledger = s.ledger
	s.owner, s.next, s.claimed = o.Owner, o.Owner.Opened, o.Owner.Opened
	s.commits, s.steps = s.group.NewLane(s.owner, "commits"), s.group.NewLane(s.owner, "steps")
}

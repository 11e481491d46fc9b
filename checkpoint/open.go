package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/meeting"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/roots"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/checkpoint/internal/upload"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/rehearse/realroot"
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

// tierKinds lists every kind of tier, the nearest first.
func (o Options) tierKinds() []tier.Kind {
	if o.tiers != nil {
		return o.tiers
	}
	return []tier.Kind{
		upload.Kind{Dir: o.CacheDir, Size: o.CacheSize},
	}
}

func open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	if err := realroot.CheckWritable(fsys); err != nil {
		return nil, err
	}
	store := Store{FS: fsys, Logger: options.Logger, Progress: options.Progress, Events: options.Events}
	group := options.Ranks.group(store)
	if err := cmp.Or(group.Validate(), options.validate()); err != nil {
		return nil, err
	}
	background := store.watchRetries(context.WithoutCancel(ctx))
	ctx, end := store.begin(ctx)
	defer end()
	if err := ledger.CheckRoot(ctx, fsys, options.AllowForeign); err != nil {
		return nil, err
	}
	used, unused, tierErr := tier.Check(ctx, options.tierKinds())
	mine, tierErr := append(tier.Names(used), options.memory.Names()...), cmp.Or(tierErr, options.memory.Check())
	opening, err := collective.Decide(ctx, group.Arrive(), mine, tierErr, func(names [][]string) (collective.Opening, error) {
		if err := tier.CheckSame(names); err != nil {
			return collective.Opening{}, err
		}
		return takeOverRoot(ctx, fsys, options, unused)
	})
	if err != nil {
		return nil, err
	}
	root := atomicfs.Tree{FS: fsys, Identity: opening.Root}
	group.Transport = collective.Store{Tree: root}
	s := newSaver(background, store, options, commit.NewWriter(group, ledger.New(root, nil), opening.Owner))
	if err := s.openTiers(ctx, used, opening.Lost); err != nil {
		s.closeTiers()
		return nil, err
	}
	return s, nil
}

// takeOverRoot runs on rank 0, once all ranks have arrived.
func takeOverRoot(ctx context.Context, fsys fs.FS, options Options, unused []tier.Kind) (collective.Opening, error) {
	root, err := ledger.Establish(ctx, fsys)
	if err != nil {
		return collective.Opening{}, err
	}
	owner, err := root.Open(ctx, options.Ranks.Launch)
	if err != nil {
		return collective.Opening{Owner: owner}, err
	}
	lost, err := tier.GiveUp(ctx, unused, root, owner)
	if err == nil && options.MemoryDir == "" && !options.LeaveMemory {
		var lostThere []string
		lostThere, err = memory.GiveUp(ctx, root, owner)
		lost = append(lost, lostThere...)
	}
	return collective.Opening{Owner: owner, Root: root.Tree.Identity, Lost: lost}, root.BlameFence(ctx, owner, err)
}

func newSaver(background context.Context, store Store, options Options, writer *commit.Writer) *Saver {
	if !options.Keep.keepsAll() {
		writer.Recheck.WholeAt = max(1, options.Keep.Last-1)
	}
	clock := grace.NewClock(writer.Group)
	s := &Saver{
		store: store, options: options, writer: writer, clock: clock, meetings: meeting.NewSeries(writer.Group, clock),
		retention:      &retention{store: store, policy: options.Keep, writer: writer, known: map[int64]Info{}},
		maxInlineBytes: format.MaxInlineBytes, turn: semaphore.NewWeighted(1), mayAdopt: true,
	}
	s.background, s.abort = context.WithCancel(background)
	return s
}

// openTiers recovers what earlier writers left in the tiers, and warns of all that is lost.
func (s *Saver) openTiers(ctx context.Context, kinds []tier.Kind, lost []string) error {
	job := tier.Job{Writer: s.writer, Background: s.background, Clock: s.clock, Retention: s.retention, OnUpload: s.store.emitUpload}
	for _, kind := range kinds {
		opened, lostThere, err := kind.Open(ctx, job)
		if err != nil {
			return err
		}
		s.tiers, lost = append(s.tiers, opened), append(lost, lostThere...)
	}
	if s.options.MemoryDir != "" {
		opened, lostThere, err := memory.Open(ctx, s.background, s.options.memory, s.writer, roots.FullName(s.store.FS))
		if err != nil {
			return err
		}
		s.memory, lost = opened, append(lost, lostThere...)
	}
	s.first = s.writer.Next()
	for _, loss := range lost {
		s.store.logger().Warn(loss)
		s.inherited = append(s.inherited, errors.New(loss))
	}
	return nil
}

package collective

import (
	"context"
	"encoding/json"
	"errors"
	"path"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// A launch that has not opened after this long is taken for dead. Being wrong would
// only make it time out.
const abandonedLaunchAge = 24 * time.Hour

// Sweep removes what the ranks of fenced jobs wrote to each other over a [Store].
func Sweep(ctx context.Context, l ledger.Ledger) error {
	s := &sweeper{ledger: l}
	if err := s.sweepDir(ctx, format.RoundsDir, s.isFencedJob); err != nil {
		return err
	}
	return s.sweepDir(ctx, format.LaunchesDir, s.isDeadLaunch)
}

type sweeper struct{ ledger ledger.Ledger }

func (s *sweeper) sweepDir(ctx context.Context, dir string, isLitter func(ctx context.Context, name string) (bool, error)) error {
	entries, err := s.ledger.Tree.FS.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		litter, err := isLitter(ctx, entry.Name)
		if litter {
			err = s.ledger.Tree.Remove(ctx, path.Join(dir, entry.Name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// isFenced reads the current owner after the writer's name was seen, so that a
// writer who has only just opened is not taken for an old one.
func (s *sweeper) isFenced(ctx context.Context, writer string) (bool, error) {
	current, err := s.ledger.CurrentOwner(ctx)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && writer != current.Writer, err
}

func (s *sweeper) isFencedJob(ctx context.Context, name string) (bool, error) {
	if _, writer, ok := format.CutNumber(name); ok {
		return s.isFenced(ctx, writer)
	}
	return false, nil
}

func (s *sweeper) isDeadLaunch(ctx context.Context, name string) (bool, error) {
	lane := path.Join(format.LaunchesDir, name)
	var decision message[Opening]
	err := s.ledger.Tree.ReadRecord(ctx, decisionDir(lane, 0, 0), &decision)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	if owner := decision.Value.Owner; owner.Opened > 0 {
		return s.isFenced(ctx, owner.Writer)
	}
	reports := reportsDir(lane, 0, 0)
	entries, err := s.ledger.Tree.FS.List(ctx, reports)
	if err != nil || len(entries) == 0 {
		return false, err
	}
	var report message[json.RawMessage]
	err = s.ledger.Tree.ReadRecord(ctx, path.Join(reports, entries[0].Name), &report)
	return err == nil && time.Since(report.Time) > abandonedLaunchAge, nil
}

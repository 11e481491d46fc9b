package collective

import (
	"context"
	"encoding/json"
	"errors"
	"path"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// A launch that has not opened after this long is taken for dead. Being wrong would
// only make it time out.
const abandonedLaunchAge = 24 * time.Hour

// Sweep removes what the ranks of fenced jobs wrote to each other.
func Sweep(ctx context.Context, l ledger.Ledger) error {
	s := &sweeper{ledger: l, currentOwner: sync.OnceValues(func() (ledger.Owner, error) { return l.CurrentOwner(ctx) })}
	if err := s.sweepDir(ctx, format.RoundsDir, s.isFencedJob); err != nil {
		return err
	}
	return s.sweepDir(ctx, format.LaunchesDir, s.isDeadLaunch)
}

type sweeper struct {
	ledger       ledger.Ledger
	currentOwner func() (ledger.Owner, error)
}

func (s *sweeper) sweepDir(ctx context.Context, dir string, isLitter func(ctx context.Context, name string) (bool, error)) error {
	entries, err := s.ledger.FS.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		litter, err := isLitter(ctx, entry.Name)
		if litter {
			err = s.ledger.FS.Remove(ctx, path.Join(dir, entry.Name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *sweeper) isBeforeCurrentOwner(opened int64) (bool, error) {
	current, err := s.currentOwner()
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && opened < current.Opened, err
}

func (s *sweeper) isFencedJob(_ context.Context, name string) (bool, error) {
	opened, ok := format.ParseNumber(name)
	if !ok {
		return false, nil
	}
	return s.isBeforeCurrentOwner(opened)
}

func (s *sweeper) isDeadLaunch(ctx context.Context, name string) (bool, error) {
	joinRound := roundDir(path.Join(format.LaunchesDir, name), 0, 0)
	var decision message[Opening[json.RawMessage]]
	err := s.ledger.ReadRecord(ctx, path.Join(joinRound, decisionName), &decision)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	if opened := decision.Value.Owner.Opened; opened > 0 {
		return s.isBeforeCurrentOwner(opened)
	}
	entries, err := s.ledger.FS.List(ctx, joinRound)
	if err != nil || len(entries) == 0 {
		return false, err
	}
	var report message[json.RawMessage]
	err = s.ledger.ReadRecord(ctx, path.Join(joinRound, entries[0].Name), &report)
	return err == nil && time.Since(report.Time) > abandonedLaunchAge, nil
}

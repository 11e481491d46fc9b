package server

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/internal/calendar"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) EndDay(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return l.self.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		date := calendar.DateOf(req.Days)
		if _, err := calendar.DayOf(date); err != nil {
			return nil, wire.Refuse(err)
		}
		if date.After(time.Now().AddDate(1, 0, 0)) {
			// A mistyped year would delete every row, and no real day could be ended afterwards.
			return nil, wire.Refuse(fmt.Errorf("%s is over a year from now", date.Format(time.DateOnly)))
		}
		if _, err := findTable[*ps.SparseTable](l.self.currentTables(), req.Table); err != nil {
			return nil, err
		}
		s.wholeChange.Lock()
		defer s.wholeChange.Unlock()
		if err := s.err(); err != nil {
			return nil, err
		}

		shares := make([]*wire.Result, len(l.members))
		err := l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) (err error) {
			shares[i], err = m.EndDayShare(ctx, &wire.TableRequest{Call: &wire.Call{Session: s.id}, Table: req.Table, Days: req.Days})
			return err
		})
		if err != nil {
			return nil, l.failEndDay(s, err)
		}
		result := &wire.Result{}
		for _, share := range shares {
			result.Number, result.Ended = result.Number+share.Number, result.Ended || share.Ended
		}
		if result.Ended {
			l.self.opts.Logger.Info("day ended", "table", req.Table, "day", date.Format(time.DateOnly), "deleted", result.Number)
		}
		return result, nil
	})
}

// failEndDay forbids saves if the servers may now differ. It does not report a full disk as an
// interruption, after which a trainer would roll back and repeat the day for ever.
func (l *leader) failEndDay(s *session, err error) error {
	isFull := errors.Is(err, ps.ErrFull)
	if isFull && len(l.members) == 1 {
		return err
	}
	s.torn = wire.Interrupted("the day may have ended on only some servers: %v", err)
	l.interruptAllBecause(s.torn)
	if isFull {
		// On the wire, ErrFull would say that nothing has changed.
		return fmt.Errorf("the day may have ended on only some servers, so the job needs a load: %s", err.Error())
	}
	return s.torn
}

// EndDayShare goes ahead in an interrupted session too, since other servers may have.
func (m *member) EndDayShare(_ context.Context, req *wire.TableRequest) (*wire.Result, error) {
	result := &wire.Result{}
	return result, m.withTrainersExcluded(req.GetCall().GetSession(), func(*session) error {
		sparse, err := findTable[*ps.SparseTable](m.currentTables(), req.Table)
		if err != nil {
			return err
		}
		result.Number, result.Ended, err = sparse.EndDay(calendar.DateOf(req.Days))
		if err != nil {
			return fmt.Errorf("table %q: %w", req.Table, err)
		}
		if result.Ended {
			m.changes.Add(1)
		}
		return nil
	})
}

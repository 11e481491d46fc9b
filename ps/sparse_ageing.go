package ps

import (
	"time"

	"github.com/ckpt/ckpt/internal/calendar"
	"github.com/ckpt/ckpt/internal/rowrule"
)

// Age adds days to every row's count of unseen days, which a push resets. It
// does nothing in Geo mode, or unless days is positive.
//
// If the table's disk fails, so do all later calls until a load. TryAge, TrySetDay and
// TryShrink return that error instead, and leave the table as it was.
func (t *SparseTable) Age(days int) { t.failOn(t.TryAge(days)) }

// TryAge is Age that returns a disk's error.
func (t *SparseTable) TryAge(days int) error {
	return t.change(func() error { return t.age(days) })
}

func (t *SparseTable) age(days int) error {
	if t.format.Geo || days <= 0 {
		return nil
	}
	_, err := t.sweep(func(row []float32) bool {
		row[rowrule.UnseenDays] += float32(days)
		return true
	})
	return err
}

func (t *SparseTable) sweep(fn func(row []float32) (keep bool)) (deleted int64, _ error) {
	defer t.changes.Add(1)
	return t.rows.Sweep(fn)
}

// SetDay tells the table the date, and ages it by the days since the latest date it
// was told. The first call ages nothing, and neither does a repeated or earlier date,
// so every trainer may call it.
//
// The date is in days since 1970, or written as YYYYMMDD. A number that is neither
// changes nothing, and a server refuses it.
func (t *SparseTable) SetDay(day int) {
	if _, err := calendar.Interpret(day); err == nil {
		t.failOn(t.TrySetDay(day))
	}
}

// TrySetDay is SetDay that returns a disk's error, and one for a number that is no date.
func (t *SparseTable) TrySetDay(day int) error {
	day, err := calendar.Interpret(day)
	if err != nil {
		return err
	}
	return t.change(func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		today := *copyOr(t.dates.Day, day)
		if err := t.age(day - today); err != nil {
			return err
		}
		t.dates.Day = new(max(day, today))
		return nil
	})
}

// Shrink decays every row's show and click, and deletes the rows that then
// score too low or have been unseen too long. It does nothing in Geo mode.
// Every call decays again; see [SparseTable.EndDay].
func (t *SparseTable) Shrink() (deleted int64) {
	deleted, err := t.TryShrink()
	t.failOn(err)
	return deleted
}

// TryShrink is Shrink that returns a disk's error.
//
// With AdmitAfter, in the middle of a Sync step, it returns ErrFull if more of the step's keys
// would be left waiting than fit.
func (t *SparseTable) TryShrink() (deleted int64, err error) {
	err = t.change(func() (err error) {
		if t.waiting != nil {
			t.mu.Lock()
			defer t.mu.Unlock()
		}
		deleted, err = t.shrink(0, 0)
		return err
	})
	return deleted, err
}

// EndDay shrinks the table as of a date, and then ages it to the next day. Rows that
// were pushed since the table last aged count as seen on that date.
//
// For a date no later than the last that was ended it changes nothing, and returns false.
// Checkpoints remember that date, so the call may be repeated after any restart.
func (t *SparseTable) EndDay(date time.Time) (deleted int64, ended bool, err error) {
	day, err := calendar.DayOf(date)
	if err != nil {
		return 0, false, err
	}
	err = t.change(func() (err error) {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.dates.EndedDay != nil && day <= *t.dates.EndedDay {
			return nil
		}
		today := *copyOr(t.dates.Day, day)
		shrinkDay, nextDay := max(today, day), max(today, day+1)
		deleted, err = t.shrink(shrinkDay-today, nextDay-shrinkDay)
		if err == nil {
			t.dates.Day, t.dates.EndedDay, ended = &nextDay, &day, true
		}
		return err
	})
	return deleted, ended, err
}

// shrink first adds daysBefore to the rows that have aged since their last push, and
// afterwards daysAfter to all that stay. In a table with admission, the caller holds mu.
func (t *SparseTable) shrink(daysBefore, daysAfter int) (deleted int64, err error) {
	if t.format.Geo {
		return 0, nil
	}
	c := &t.config
	shrinkRow := func(row []float32) (keep bool) {
		if row[rowrule.UnseenDays] > 0 {
			row[rowrule.UnseenDays] += float32(daysBefore)
		}
		row[rowrule.Show], row[rowrule.Click] = float32(row[rowrule.Show]*valueOf(c.DecayRate)), float32(row[rowrule.Click]*valueOf(c.DecayRate))
		if t.format.Score(row) < c.DeleteThreshold || row[rowrule.UnseenDays] > float32(*c.DeleteAfterUnseenDays) {
			return false
		}
		row[rowrule.UnseenDays] += float32(daysAfter)
		return true
	}
	if err := t.checkHeldKeysFit(shrinkRow); err != nil {
		return 0, err
	}
	deleted, err = t.sweep(shrinkRow)
	if err == nil && t.waiting != nil {
		t.forgetWaiting()
	}
	return deleted, err
}

package ps

import (
	"time"

	"github.com/ckpt/ckpt/ps/internal/calendar"
)

// Age adds days to every row's count of unseen days, which a push resets. It
// does nothing in Geo mode, or unless days is positive.
func (t *SparseTable) Age(days int) {
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.age(days)
}

func (t *SparseTable) age(days int) {
	if t.format.geo || days <= 0 {
		return
	}
	t.store.Sweep(func(_ uint64, row []float32) bool {
		row[RowUnseenDays] += float32(days)
		return true
	})
}

// SetDay tells the table the date, and ages it by the days since the latest date it
// was told. The first call ages nothing, and neither does a repeated or earlier date,
// so every trainer may call it.
//
// The date is in days since 1970, or written as YYYYMMDD. A number that is neither
// changes nothing, and a server refuses it.
func (t *SparseTable) SetDay(day int) {
	day, err := calendar.Interpret(day)
	if err != nil {
		return
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.day != nil {
		day = max(day, *t.day)
		t.age(day - *t.day)
	}
	t.day = &day
}

// Shrink decays every row's show and click, and deletes the rows that then
// score too low or have been unseen too long. It does nothing in Geo mode.
// Every call decays again; see [SparseTable.EndDay].
func (t *SparseTable) Shrink() (deleted int64) {
	t.cut.RLock()
	defer t.cut.RUnlock()
	return t.shrink(0, 0)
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
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endedDay != nil && day <= *t.endedDay {
		return 0, false, nil
	}
	today := *copyOr(t.day, day)
	shrinkDay, nextDay := max(today, day), max(today, day+1)
	deleted = t.shrink(shrinkDay-today, nextDay-shrinkDay)
	t.day, t.endedDay = &nextDay, &day
	return deleted, true, nil
}

// shrink first adds daysBefore to the rows that have aged since their last push, and
// afterwards daysAfter to all that stay.
func (t *SparseTable) shrink(daysBefore, daysAfter int) (deleted int64) {
	if t.format.geo {
		return 0
	}
	c := &t.config
	t.store.Sweep(func(_ uint64, row []float32) bool {
		if row[RowUnseenDays] > 0 {
			row[RowUnseenDays] += float32(daysBefore)
		}
		row[RowShow], row[RowClick] = float32(row[RowShow]*c.DecayRate), float32(row[RowClick]*c.DecayRate)
		if t.format.score(row) < c.DeleteThreshold || row[RowUnseenDays] > float32(*c.DeleteAfterUnseenDays) {
			deleted++
			return false
		}
		row[RowUnseenDays] += float32(daysAfter)
		return true
	})
	return deleted
}

// dates are a table's days since 1970, each nil until it is known.
type dates struct {
	day      *int // that the rows have aged to
	endedDay *int // the last that EndDay ended
}

// latestDates returns the latest dates that any server was told.
func (s *Stored) latestDates() dates {
	var latest dates
	for _, chain := range s.chains {
		newest := chain[len(chain)-1]
		latest = dates{laterDay(latest.day, newest.Day), laterDay(latest.endedDay, newest.EndedDay)}
	}
	return latest
}

// laterDay interprets stored, which earlier releases kept as SetDay got it.
func laterDay(latest, stored *int) *int {
	if stored == nil {
		return latest
	}
	day, err := calendar.Interpret(*stored)
	if err != nil || latest != nil && *latest >= day {
		return latest
	}
	return &day
}

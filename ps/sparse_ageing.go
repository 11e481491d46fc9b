package ps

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

// SetDay tells the table the date, in days since 1970, and ages it by the days
// since the latest date it was told. The first call ages nothing, and neither
// does a repeated or earlier date, so every trainer may call it.
func (t *SparseTable) SetDay(day int) {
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
func (t *SparseTable) Shrink() (deleted int64) {
	if t.format.geo {
		return 0
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	c := &t.config
	t.store.Sweep(func(_ uint64, row []float32) bool {
		row[RowShow], row[RowClick] = float32(row[RowShow]*c.DecayRate), float32(row[RowClick]*c.DecayRate)
		if t.format.score(row) < c.DeleteThreshold || row[RowUnseenDays] > float32(*c.DeleteAfterUnseenDays) {
			deleted++
			return false
		}
		return true
	})
	return deleted
}

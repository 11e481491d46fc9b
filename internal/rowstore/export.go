package rowstore

import "slices"

// An Export is a store's records as they were at one moment, and what had happened to
// them since the previous Export. Rows that a committed Export selected count as served.
type Export struct {
	all     *View
	changes [Shards]tracker
	served  [Shards]bitmap
}

// Export is Freeze for an export. It starts tracking changes afresh, apart from Cut.
func (s *Store) Export() *Export {
	e := new(Export)
	e.all = s.freeze(func(sh *shard) selection {
		e.changes[sh.number], e.served[sh.number] = sh.sinceExport.restart(), slices.Clone(sh.served)
		return selection{}
	})
	return e
}

// KnowsChanges reports whether every change since the previous Export was recorded.
func (e *Export) KnowsChanges() bool {
	return !slices.ContainsFunc(e.changes[:], func(t tracker) bool { return !t.isRunning })
}

// Close ends the Export and its selections.
func (e *Export) Close() { e.all.Close() }

// A Selection is a view of some of an Export's records. It is not closed by itself. Its
// Total is the number of rows that are served once it is committed.
type Selection struct {
	*View
	isDelta bool
}

// Select returns the rows that keep accepts. A delta looks only at those that have
// changed, and has the keys that were deleted.
func (e *Export) Select(delta bool, keep func(row []float32) bool) (Selected, error) {
	v := &View{store: e.all.store, frozen: e.all.frozen}
	for i := range v.selections {
		candidates := selection{partial: delta, selected: e.changes[i].changed}
		v.selections[i] = selection{partial: true, selected: e.selectInShard(i, candidates, keep)}
		served := v.selections[i].selected
		if delta {
			v.selections[i].deleted, served = e.changes[i].deleted, served.union(e.served[i])
		}
		v.total += served.count()
	}
	return Selection{v, delta}, nil
}

func (e *Export) selectInShard(i int, candidates selection, keep func(row []float32) bool) (selected bitmap) {
	sh, frozen := &e.all.store.shards[i], &e.all.frozen[i]
	for start := uint32(0); start < frozen.len; start += batchKeys {
		sh.RLock()
		for id := start; id < min(start+batchKeys, frozen.len); id++ {
			if candidates.has(id) && keep(frozen.at(sh, id).Row()) {
				selected.add(id)
			}
		}
		sh.RUnlock()
	}
	return selected
}

// Commit marks the selected rows as served, and takes from one column of each what the
// selection saw there. That is no change for the next Export.
//
// If the selection will not be read again, set isLastUse. Each shard is then let go
// before it is changed, which spares a copy of every row.
func (s Selection) Commit(column int, isLastUse bool) error {
	var seen []seenValue
	buffer := s.Buffer()
	for i := range Shards {
		seen = seen[:0]
		_ = s.Read(i, buffer, func(records []float32) error { // fails only if this function does
			for record := range slices.Chunk(Record(records), s.store.stride) {
				seen = append(seen, seenValue{record.Key(), record.Row()[column]})
			}
			return nil
		})
		if isLastUse {
			s.letGo(i)
		}
		s.store.shards[i].markServed(seen, column, s.isDelta)
	}
	return nil
}

type seenValue struct {
	key   uint64
	value float32
}

func (s *shard) markServed(seen []seenValue, column int, isDelta bool) {
	if !isDelta {
		s.Lock()
		s.served = nil
		s.Unlock()
	}
	// The next export deletes these, even if they have been created again.
	isDeleted, deletionsRead := map[uint64]bool{}, 0
	for batch := range slices.Chunk(seen, batchKeys) {
		s.Lock()
		for ; deletionsRead < len(s.sinceExport.deleted); deletionsRead++ {
			isDeleted[s.sinceExport.deleted[deletionsRead]] = true
		}
		for _, row := range batch {
			id, found := s.findRecord(row.key, tagOf(row.key))
			if found && !isDeleted[row.key] {
				s.served.add(id)
			}
			if found && row.value != 0 {
				s.sinceCut.recordChange(id)
				value := &s.preserve(id).Row()[column]
				*value = max(*value-row.value, 0) // a row that was created again has less to give
			}
		}
		s.Unlock()
	}
}

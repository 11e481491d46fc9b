package rowstore

// A tracker records what has happened to a shard's records since it was started.
// The zero tracker is stopped, and knows nothing.
type tracker struct {
	isRunning bool
	changed   bitmap
	deleted   []uint64
}

// restart returns what the tracker has recorded so far.
func (t *tracker) restart() tracker {
	recorded := *t
	*t = tracker{isRunning: true}
	return recorded
}

func (t *tracker) recordChange(id uint32) {
	if t.isRunning {
		t.changed.add(id)
	}
}

// recordRemoval is told that the last record has taken the place of key's.
func (t *tracker) recordRemoval(key uint64, id, last uint32) {
	// Give up once the deletions far outnumber the rows: the list would grow for
	// as long as nobody saves, and a full snapshot is the smaller one by then.
	if len(t.deleted) > 4*int(last+1)+4096 {
		*t = tracker{}
	}
	if t.isRunning {
		t.deleted = append(t.deleted, key)
		t.changed.move(last, id)
	}
}

func (t *tracker) bytes() int64 { return 8 * int64(cap(t.changed)+cap(t.deleted)) }

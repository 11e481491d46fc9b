package ps

import (
	"cmp"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A layerMerger sorts records and deletions into CompareKeys order. Of several for
// one key, the last counts.
type layerMerger struct {
	stride  int
	records []float32
	events  []mergeEvent
}

type mergeEvent struct {
	hash    uint64
	at      int // len(records) when it happened
	deleted bool
}

func newLayerMerger(width int) *layerMerger { return &layerMerger{stride: rowstore.KeyWidth + width} }

func (m *layerMerger) add(records []float32) error {
	for at := 0; at < len(records); at += m.stride {
		key := rowstore.Record(records[at:]).Key()
		m.events = append(m.events, mergeEvent{hash: rowrule.Mix(key), at: len(m.records) + at})
	}
	m.records = append(m.records, records...)
	return nil
}

func (m *layerMerger) delete(keys []uint64) {
	for _, key := range keys {
		// Just after the last record so far, and before the next.
		m.events = append(m.events, mergeEvent{hash: rowrule.Mix(key), at: len(m.records) - 1, deleted: true})
	}
}

// drain calls fn with each row that is left, and empties the merger.
func (m *layerMerger) drain(fn func(key uint64, row []float32) error) error {
	slices.SortFunc(m.events, func(a, b mergeEvent) int {
		return cmp.Or(cmp.Compare(a.hash, b.hash), cmp.Compare(a.at, b.at))
	})
	for i, e := range m.events {
		if e.deleted || i+1 < len(m.events) && m.events[i+1].hash == e.hash {
			continue
		}
		record := rowstore.Record(m.records[e.at : e.at+m.stride : e.at+m.stride])
		if err := fn(record.Key(), record.Row()); err != nil {
			return err
		}
	}
	m.records, m.events = m.records[:0], m.events[:0]
	return nil
}

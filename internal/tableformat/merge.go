package tableformat

import (
	"cmp"
	"context"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// ScanSegments calls fn with each row that some segments of a chain hold after its last
// delta, in the order of the keys' hashes.
func ScanSegments(ctx context.Context, chain []*Layer, from, to int, fn func(uint64, []float32) error) error {
	readers := make([]*SegmentReader, len(chain))
	for i, l := range chain {
		readers[i] = l.NewSegmentReader(from, to)
		defer readers[i].Close()
	}
	merge := newLayerMerger(chain[0].RowWidth)
	for range to - from {
		for _, r := range readers {
			if err := r.ReadSegment(ctx, merge.delete, merge.add); err != nil {
				return err
			}
		}
		if err := merge.drain(fn); err != nil {
			return err
		}
	}
	return nil
}

// ScanView is ScanSegments for all rows of a view.
func ScanView(view rowstore.Frozen, width int, fn func(key uint64, row []float32) error) error {
	merge, buffer := newLayerMerger(width), view.Buffer()
	for shard := range rowstore.Shards {
		err := view.Read(shard, buffer, func(records []float32) error {
			if err := merge.add(records); err != nil || !view.IsSorted() {
				return err
			}
			return merge.drain(fn)
		})
		if err != nil {
			return err
		}
		if err := merge.drain(fn); err != nil {
			return err
		}
	}
	return nil
}

// A layerMerger sorts records and deletions by the hashes of their keys. Of several for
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

package tableformat

import (
	"context"
	"slices"

	"github.com/ckpt/ckpt/internal/rowstore"
)

// StreamSegments passes on the records of some segments of a chain as they are after its
// last delta, segment by segment but in no order within one. It holds only the keys that
// the deltas have in one segment.
func StreamSegments(ctx context.Context, chain []*Layer, from, to int, fn func(records []float32) error) error {
	readers := make([]*SegmentReader, len(chain))
	for i, l := range chain {
		readers[i] = l.NewSegmentReader(from, to)
		defer readers[i].Close()
	}
	superseded := map[uint64]struct{}{}
	for range to - from {
		clear(superseded)
		for i, r := range slices.Backward(readers) {
			var deleted []uint64
			err := r.ReadSegment(ctx, func(keys []uint64) { deleted = keys }, func(records []float32) error {
				return fn(dropSuperseded(records, r.layer.Stride(), superseded, i > 0))
			})
			if err != nil {
				return err
			}
			for _, key := range deleted {
				superseded[key] = struct{}{}
			}
		}
	}
	return nil
}

// dropSuperseded works in place. If older layers follow, it adds the keys that stay.
func dropSuperseded(records []float32, stride int, superseded map[uint64]struct{}, olderFollow bool) []float32 {
	if len(superseded) == 0 && !olderFollow {
		return records
	}
	kept := records[:0]
	for record := range slices.Chunk(rowstore.Record(records), stride) {
		key := record.Key()
		if _, isSuperseded := superseded[key]; isSuperseded {
			continue
		}
		kept = append(kept, record...)
		if olderFollow {
			superseded[key] = struct{}{}
		}
	}
	return kept
}

package tableformat

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A SegmentReader reads consecutive segments of a layer, with one stream for
// all that it needs of a file.
type SegmentReader struct {
	layer         *Layer
	segment, end  int
	rows, deleted stream
	buffer        []float32
}

// A stream is a range of a file, opened when it is first read.
type stream struct {
	file *checkpoint.StoredFile
	r    io.ReadCloser
}

// NewSegmentReader returns a reader of the segments from one up to another.
func (l *Layer) NewSegmentReader(from, to int) *SegmentReader {
	const bufferBytes = 256 << 10
	records := min(slices.Max(l.Records), bufferBytes/l.RecordBytes()+1)
	return &SegmentReader{layer: l, segment: from, end: to, buffer: make([]float32, int(records)*l.Stride())}
}

// ReadSegment passes on a segment's deleted keys, and then its records, a few at a time.
func (r *SegmentReader) ReadSegment(ctx context.Context, remove func(keys []uint64), add func(records []float32) error) error {
	l, at := r.layer, r.segment
	r.segment++
	if l.Deleted[at] > 0 {
		r.deleted.open(ctx, l.deleted, l.Deleted[:at], l.Deleted[at:r.end], keyBytes)
		keys := make([]uint64, l.Deleted[at])
		if err := r.deleted.fill(mem.Bytes(keys)); err != nil {
			return err
		}
		remove(keys)
	}
	file := at * l.Files / rowstore.Shards
	from, to := l.segmentsOf(file)
	for floats := int(l.Records[at]) * l.Stride(); floats > 0; floats -= len(r.buffer) {
		r.rows.open(ctx, l.rows[file], l.Records[from:at], l.Records[at:min(to, r.end)], l.RecordBytes())
		records := r.buffer[:min(floats, len(r.buffer))]
		if err := r.rows.fill(mem.Bytes(records)); err != nil {
			return err
		}
		if err := add(records); err != nil {
			return err
		}
	}
	return nil
}

// Close releases the open files.
func (r *SegmentReader) Close() {
	r.rows.close()
	r.deleted.close()
}

// open starts on the wanted segments of a file, unless that file is open.
func (s *stream) open(ctx context.Context, file *checkpoint.StoredFile, skipped, wanted []int64, itemBytes int64) {
	if s.file != file {
		s.close()
		s.file, s.r = file, file.Open(ctx, Sum(skipped)*itemBytes, Sum(wanted)*itemBytes)
	}
}

func (s *stream) fill(data []byte) error {
	if _, err := io.ReadFull(s.r, data); err != nil {
		return fmt.Errorf("read %s: %w", s.file.Name(), err)
	}
	return nil
}

func (s *stream) close() {
	if s.r != nil {
		s.r.Close()
	}
}

package chunk

import (
	"cmp"
	"io"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A Writer encodes the files of one save.
type Writer struct {
	Compress bool
	// Known, if set, holds chunks that are referred to instead of stored again.
	Known Index
	Meter *Meter
}

func (w Writer) packs() bool { return w.Compress || w.Known != nil }

// Plan starts the record of a file that will be stored under storedPath.
func (w Writer) Plan(name, storedPath string, sizeHint int64) format.File {
	record := format.File{Name: format.EscapedName(name), Path: storedPath, ChunkSize: 1 << 20}
	// Larger chunks keep the manifest small, at the cost of coarser reads and reuse.
	if sizeHint > 4<<30 {
		record.ChunkSize = format.MaxChunkSize
	}
	if w.packs() {
		record.Path += format.PackedSuffix
	}
	return record
}

// Write sends what produce writes to out in its stored form, and completes the
// record that Plan began. scanner is written the plain bytes as they are checksummed. It may be repeated.
func (w Writer) Write(out, scanner io.Writer, record *format.File, produce func(io.Writer) error) (err error) {
	stored := &digester{next: out, scanner: scanner, chunkSize: record.ChunkSize}
	metered := func(to io.Writer) error { return produce(w.Meter.watch(to)) }
	if w.packs() {
		stored.scanner = io.Discard
		record.Packed, err = pack(stored, scanner, w.Compress, w.Known, metered)
	} else {
		err = metered(stored)
	}
	record.Digest = stored.finish()
	return cmp.Or(err, stored.err) // in case produce overlooked a failed write
}

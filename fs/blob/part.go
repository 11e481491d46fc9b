package blob

import (
	"context"
	"io"
	"os"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// What S3 allows of a multipart upload.
	maxParts    = 10_000
	maxPartSize = 5 << 30

	// usualPartSize is also as much of any part as is held in memory.
	usualPartSize = 8 << 20
	// growFrom is where the parts of an object that outgrew its hint start to grow.
	growFrom = 32 << 30
)

// partSize returns the size of the part that starts at offset. An object as large
// as its hint has equal parts, at most 9,000. Past the hint parts keep growing, so
// that even an object of unknown size reaches 5 TiB within maxParts.
func partSize(sizeHint, offset int64) int64 {
	size := max(usualPartSize, sizeHint/9000+1)
	if offset > max(sizeHint, growFrom) {
		size = max(size, offset/1000)
	}
	return min((size+mem.BlockSize-1)/mem.BlockSize*mem.BlockSize, maxPartSize)
}

// A part buffers one request's body, which must have a known length and be
// readable again for a retry. Past usualPartSize bytes it continues in a temporary
// file, so that memory does not grow with the object.
type part struct {
	limit  int64
	size   int64
	blocks [][]byte
	spool  *os.File
	slot   slots // holds this part's slot

	// noteProgress is called when a request has read further than any before it.
	noteProgress func()
	furthest     atomic.Int64
	wasRewound   atomic.Bool
}

// slots limits how many parts exist. Sending takes a slot, and receiving frees one.
type slots chan struct{}

// newPart waits for a slot of either kind. It prefers own, which only one upload
// can use.
func newPart(ctx context.Context, limit int64, own, shared slots) (*part, error) {
	p := &part{limit: limit, slot: own, noteProgress: func() { wait.NoteProgress(ctx) }}
	select {
	case own <- struct{}{}:
		return p, nil
	default:
	}
	select {
	case own <- struct{}{}:
		return p, nil
	case shared <- struct{}{}:
		p.slot = shared
		return p, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// fill appends some of p, at least one byte unless the part is full.
func (b *part) fill(p []byte) (n int, err error) {
	p = p[:min(int64(len(p)), b.limit-b.size)]
	if b.size < usualPartSize {
		if b.size == int64(len(b.blocks))*mem.BlockSize {
			b.blocks = append(b.blocks, mem.GetBlock())
		}
		n = copy(b.blocks[len(b.blocks)-1][b.size%mem.BlockSize:], p)
	} else {
		n, err = b.fillSpool(p)
		if err != nil {
			err = storeError{text: "buffer a large part: " + err.Error()}
		}
	}
	b.size += int64(n)
	return n, err
}

func (b *part) fillSpool(p []byte) (n int, err error) {
	if b.spool == nil {
		b.spool, err = os.CreateTemp("", "ckpt-part-")
		if err != nil {
			return 0, err
		}
		// Without a name, the file goes away even if the process is killed.
		if err := os.Remove(b.spool.Name()); err != nil {
			return 0, err
		}
	}
	return b.spool.Write(p)
}

func (b *part) reader() *io.SectionReader { return io.NewSectionReader(b, 0, b.size) }

// ReadAt is only asked for bytes that the part holds.
func (b *part) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset == 0 && b.furthest.Load() == b.size && !b.wasRewound.Swap(true) {
		b.furthest.Store(0) // the first reading may only have been for a checksum
	}
	if end := offset + int64(len(p)); end > b.furthest.Load() {
		b.furthest.Store(end)
		b.noteProgress()
	}
	for n < len(p) && offset < usualPartSize {
		copied := copy(p[n:], b.blocks[offset/mem.BlockSize][offset%mem.BlockSize:])
		n += copied
		offset += int64(copied)
	}
	if n == len(p) {
		return n, nil
	}
	rest, err := b.spool.ReadAt(p[n:], offset-usualPartSize)
	return n + rest, err
}

func (b *part) free() {
	for _, block := range b.blocks {
		mem.PutBlock(block)
	}
	if b.spool != nil {
		_ = b.spool.Close() // nothing in it is needed any more
	}
	<-b.slot
}

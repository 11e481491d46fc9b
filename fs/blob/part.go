package blob

import (
	"context"
	"io"
	"os"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// What S3 allows of a multipart upload.
	maxParts    = 10_000
	maxPartSize = 5 << 30

	// usualPartSize is also as much of any part as is copied to memory.
	usualPartSize = 8 << 20
	// stablePartSize is how large a part may get where that takes no copy. Servers
	// spend time on each request, and more on joining parts.
	stablePartSize = 64 << 20
	// minStable is the least that is worth keeping track of instead of copying.
	minStable = 32 << 10
	// growFrom is where the parts of an object that outgrew its hint start to grow.
	growFrom = 32 << 30
)

// partSize returns the least size of the part that starts at offset. An object as large
// as its hint has equal parts, at most 9,000. Past the hint parts keep growing, so
// that even an object of unknown size reaches 5 TiB within maxParts.
func partSize(sizeHint, offset int64) int64 {
	size := max(usualPartSize, sizeHint/9000+1)
	if offset > max(sizeHint, growFrom) {
		size = max(size, offset/1000)
	}
	return min((size+mem.BlockSize-1)/mem.BlockSize*mem.BlockSize, maxPartSize)
}

// A part holds one request's body, which must have a known length and be readable again
// for a retry. It refers to stable bytes, and copies others. Past usualPartSize copied
// bytes it continues in a temporary file, so that memory does not grow with the object.
type part struct {
	least, most int64 // bytes, unless it is the last
	size        int64
	pieces      []piece // what comes before the spool
	endsInCopy  bool    // so the next copy extends the last piece
	copied      int64
	blocks      [][]byte
	spool       *os.File
	slot        slots // holds this part's slot

	// A request that has failed may go on reading, when the memory is no longer ours.
	freeing sync.RWMutex
	isFreed bool

	// noteProgress is called when a request has read further than any before it.
	noteProgress func()
	furthest     atomic.Int64
	wasRewound   atomic.Bool
}

// A piece is bytes of a part, and where in the part they end.
type piece struct {
	data []byte
	end  int64
}

// slots limits how many parts exist. Sending takes a slot, and receiving frees one.
type slots chan struct{}

// newPart waits for a slot of either kind. It prefers own, which only one upload
// can use.
func newPart(ctx context.Context, least, most int64, own, shared slots) (*part, error) {
	p := &part{least: least, most: most, slot: own, noteProgress: func() { wait.NoteProgress(ctx) }}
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

// room returns how many more bytes of a kind the part takes.
func (b *part) room(isStable bool) int64 {
	switch {
	case b.spool != nil:
		return b.least - b.size
	case isStable:
		return b.most - b.size
	}
	return min(b.most-b.size, max(b.least-b.size, usualPartSize-b.copied))
}

// fill appends some of p, at least one byte if there is room.
func (b *part) fill(p []byte, isStable bool) (n int, err error) {
	p = p[:min(int64(len(p)), b.room(isStable))]
	switch {
	case isStable && b.spool == nil:
		n = len(p)
		b.pieces, b.endsInCopy = append(b.pieces, piece{p, b.size + int64(n)}), false
	case b.copied < usualPartSize:
		n = b.fillBlock(p)
	default:
		n, err = b.fillSpool(p)
		if err != nil {
			err = storeError{text: "buffer a large part: " + err.Error()}
		}
	}
	b.size += int64(n)
	return n, err
}

func (b *part) fillBlock(p []byte) int {
	used := b.copied % mem.BlockSize
	if used == 0 {
		b.blocks = append(b.blocks, mem.GetBlock())
	}
	room := b.blocks[len(b.blocks)-1][used:]
	n := copy(room, p)
	b.copied += int64(n)
	next := piece{room[:n], b.size + int64(n)}
	if last := len(b.pieces) - 1; used > 0 && b.endsInCopy {
		b.pieces[last] = piece{b.pieces[last].data[:len(b.pieces[last].data)+n], next.end}
	} else {
		b.pieces = append(b.pieces, next)
	}
	b.endsInCopy = true
	return n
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

// peek writes all of a request's body to w. A part does that without a copy, and counts it as no progress.
func peek(w io.Writer, body *io.SectionReader) error {
	from, _, _ := body.Outer()
	b, isPart := from.(*part)
	if !isPart {
		_, err := io.Copy(w, io.NewSectionReader(body, 0, body.Size()))
		return err
	}
	spooled := b.size
	for _, piece := range b.pieces {
		if _, err := w.Write(piece.data); err != nil {
			return err
		}
		spooled = b.size - piece.end
	}
	if spooled == 0 {
		return nil
	}
	_, err := io.Copy(w, io.NewSectionReader(b.spool, 0, spooled))
	return err
}

// ReadAt is only asked for bytes that the part holds.
func (b *part) ReadAt(p []byte, offset int64) (n int, err error) {
	b.freeing.RLock()
	defer b.freeing.RUnlock()
	if b.isFreed {
		return 0, os.ErrClosed
	}
	if offset == 0 && b.furthest.Load() == b.size && !b.wasRewound.Swap(true) {
		b.furthest.Store(0) // the first reading may only have been for a signature
	}
	if end := offset + int64(len(p)); end > b.furthest.Load() {
		b.furthest.Store(end)
		b.noteProgress()
	}
	first := sort.Search(len(b.pieces), func(i int) bool { return b.pieces[i].end > offset })
	for _, piece := range b.pieces[first:] {
		if n == len(p) {
			break
		}
		copied := copy(p[n:], piece.data[int64(len(piece.data))-(piece.end-offset):])
		n += copied
		offset += int64(copied)
	}
	if n == len(p) {
		return n, nil
	}
	rest, err := b.spool.ReadAt(p[n:], offset-b.pieces[len(b.pieces)-1].end)
	return n + rest, err
}

func (b *part) free() {
	b.freeing.Lock()
	defer b.freeing.Unlock()
	b.isFreed = true
	for _, block := range b.blocks {
		mem.PutBlock(block)
	}
	if b.spool != nil {
		_ = b.spool.Close() // nothing in it is needed any more
	}
	<-b.slot
}

package fs

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/mem"
)

const (
	// Below this size, a transfer is cheaper through the page cache or a copy.
	minDirect = 256 << 10
	// writeDepth is how many writes to one preallocated file are in flight.
	writeDepth = 3
)

// A localWriter sends large aligned slices straight to the disk, and gathers the
// rest in blocks that are written while the caller goes on.
type localWriter struct {
	ctx      context.Context
	file     *os.File
	sizeHint int64

	offset       int64  // of the first byte not yet handed to a write
	block        []byte // gathered bytes that belong at offset
	started      bool
	direct       bool
	preallocated bool
	writes       *errgroup.Group
}

func (w *localWriter) Write(p []byte) (int, error) {
	total := len(p)
	for len(p) > 0 {
		if err := context.Cause(w.ctx); err != nil {
			return total - len(p), err
		}
		if len(p) >= minDirect && mem.IsAligned(p) && len(w.block)%mem.PageSize == 0 {
			n := min(len(p), 16*mem.BlockSize) &^ (mem.PageSize - 1)
			w.writeInPlace(p[:n])
			p = p[n:]
			continue
		}
		w.makeRoom(len(p))
		n := min(len(p), cap(w.block)-len(w.block))
		w.block, p = append(w.block, p[:n]...), p[n:]
		if len(w.block) == cap(w.block) {
			w.flushBlock()
		}
	}
	return total, nil
}

// smallBlocks hold a header, or the small tensors between two large ones. Faulting in a
// whole block for those would keep the disk waiting.
var smallBlocks = mem.Pool{New: func() any { return (*[minDirect]byte)(mem.Aligned(minDirect)) }}

// makeRoom takes a whole block only once the gathered bytes would outgrow a small one.
func (w *localWriter) makeRoom(more int) {
	switch small := w.block; {
	case small == nil && more < minDirect:
		w.block = smallBlocks.Get().(*[minDirect]byte)[:0]
	case small == nil:
		w.block = mem.GetBlock()[:0]
	case cap(small) == minDirect && len(small)+more >= minDirect:
		w.block = append(mem.GetBlock()[:0], small...)
		putGathered(small)
	}
}

func putGathered(block []byte) {
	if cap(block) == minDirect {
		smallBlocks.Put((*[minDirect]byte)(block[:minDirect]))
	} else {
		mem.PutBlock(block)
	}
}

// start chooses how to write, once the file has proved large. Writes are issued
// in order, one at a time, unless the whole file could be preallocated.
func (w *localWriter) start() {
	if w.started {
		return
	}
	w.started = true
	w.direct = setDirect(w.file, true)
	w.preallocated = w.direct && w.sizeHint > 0 && preallocate(w.file, w.sizeHint)
	w.writes, w.ctx = errgroup.WithContext(w.ctx)
	if w.preallocated {
		w.writes.SetLimit(writeDepth)
	} else {
		w.writes.SetLimit(1)
	}
}

func (w *localWriter) submit(p []byte, done func()) {
	w.start()
	offset := w.offset
	w.offset += int64(len(p))
	w.writes.Go(func() error {
		defer done()
		_, err := writeDirect(w.file, p, offset)
		if errors.Is(err, syscall.EINVAL) && w.direct {
			// The filesystem took the flag, but wants another alignment.
			setDirect(w.file, false)
			_, err = w.file.WriteAt(p, offset)
		}
		if !w.direct {
			startWriteback(w.file, offset, int64(len(p)))
		}
		return err
	})
}

// writeInPlace returns only when p is no longer in use.
func (w *localWriter) writeInPlace(p []byte) {
	w.flushBlock()
	var pieces sync.WaitGroup
	for at := 0; at < len(p); at += mem.BlockSize {
		pieces.Add(1)
		w.submit(p[at:min(at+mem.BlockSize, len(p))], pieces.Done)
	}
	pieces.Wait()
}

func (w *localWriter) flushBlock() {
	if block := w.block; block != nil {
		w.block = nil
		w.submit(block, func() { putGathered(block) })
	}
}

// finish waits for every write and, unless err is set, completes the file.
func (w *localWriter) finish(err error) error {
	var tail []byte
	if block := w.block; block != nil {
		defer putGathered(block)
		tail = block
		if whole := len(block) &^ (mem.PageSize - 1); err == nil && whole >= minDirect {
			w.submit(block[:whole], func() {})
			tail = block[whole:]
		}
	}
	if err == nil {
		err = context.Cause(w.ctx)
	}
	if w.started {
		err = cmp.Or(err, w.writes.Wait())
	}
	if err != nil {
		return err
	}
	if w.direct {
		setDirect(w.file, false)
	}
	if _, err := w.file.WriteAt(tail, w.offset); err != nil {
		return err
	}
	if size := w.offset + int64(len(tail)); w.preallocated && size < w.sizeHint {
		return w.file.Truncate(size)
	}
	return nil
}

package fs

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"

	"github.com/ckpt/ckpt/internal/mem"
)

// maxBufferedRead lets a caller use what was copied while that is still in the processor's cache.
const maxBufferedRead = 1 << 20

// A localReader reads one range: from the page cache if the range is small or
// already there, and otherwise straight from the disk.
type localReader struct {
	ctx         context.Context
	disk        *LocalFS
	file        *os.File
	offset, end int64
	direct      bool
	block       []byte // lent on the first read that direct I/O cannot take
	unread      []byte // the part of block that starts at offset
}

func newLocalReader(ctx context.Context, disk *LocalFS, file *os.File, offset, end int64) *localReader {
	direct := end-offset >= minDirect && !isCached(file, offset, minDirect) && setDirect(file, true)
	return &localReader{ctx: ctx, disk: disk, file: file, offset: offset, end: end, direct: direct}
}

func (r *localReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	if r.offset >= r.end {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), r.end-r.offset)]
	n, err := r.readAtOffset(p)
	if r.direct && errors.Is(err, syscall.EINVAL) {
		// The filesystem took the flag, but wants another alignment.
		r.direct = false
		setDirect(r.file, false)
		n, err = r.readAtOffset(p)
	}
	r.offset += int64(n)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF // the file shrank after Open
	} else if errors.Is(err, syscall.ESTALE) {
		err = r.disk.explainStaleRead(r.file.Name(), err)
	}
	return n, err
}

func (r *localReader) readAtOffset(p []byte) (int, error) {
	if len(r.unread) == 0 {
		if !r.direct {
			return r.disk.readAt(r.file, p[:min(len(p), maxBufferedRead)], r.offset)
		}
		if len(p) >= minDirect && mem.IsAligned(p) && r.offset%mem.PageSize == 0 {
			return r.disk.readDirect(r.file, p[:len(p)&^(mem.PageSize-1)], r.offset)
		}
		if err := r.fillBlock(); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// fillBlock reads whole pages around the next bytes of the range.
func (r *localReader) fillBlock() error {
	if r.block == nil {
		r.block = mem.GetBlock()
	}
	skip := r.offset % mem.PageSize
	start := r.offset - skip
	want := min(mem.BlockSize, r.end-start)
	n, err := r.disk.readDirect(r.file, r.block[:(want+mem.PageSize-1)&^(mem.PageSize-1)], start)
	if int64(n) < want {
		return err
	}
	r.unread = r.block[skip:want]
	return nil
}

func (r *localReader) Close() error {
	if r.block != nil {
		mem.PutBlock(r.block)
		r.block, r.unread = nil, nil
	}
	return r.file.Close()
}

package chunk

import (
	"context"
	"io"

	"github.com/ckpt/ckpt/internal/mem"
)

const readAhead = 3

// Open streams length bytes from offset, or the rest if length is negative. It
// reads a few blocks ahead. Any error, a range outside the file included, comes
// from Read.
func (f *File) Open(ctx context.Context, offset, length int64) io.ReadCloser {
	if length < 0 {
		length = f.Size() - offset
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &stream{ctx: ctx, cancel: cancel, file: f, next: offset, end: offset + length}
	if offset < 0 || length < 0 || length > f.Size()-offset {
		s.err = f.errOutOfRange(offset, length)
	} else {
		s.fetch()
	}
	return s
}

// CopyTo writes the whole file to w.
func (f *File) CopyTo(ctx context.Context, w io.Writer) error {
	if 0 < f.Size() && f.Size() <= mem.BlockSize { // there is nothing to read ahead
		block := mem.GetBlock()
		defer mem.PutBlock(block)
		if err := f.Read(ctx, Range{Data: block[:f.Size()]}); err != nil {
			return err
		}
		_, err := w.Write(block[:f.Size()])
		return err
	}
	r := f.Open(ctx, 0, -1)
	defer r.Close()
	_, err := io.Copy(w, r)
	return err
}

type stream struct {
	ctx       context.Context
	cancel    context.CancelFunc
	file      *File
	next, end int64
	windows   []*window // in file order; the first is being consumed
	err       error
}

type window struct {
	block, unread []byte
	done          chan struct{}
	err           error
}

// fetch starts reading the next window. Windows end on block boundaries, so that
// no chunk is fetched twice.
func (s *stream) fetch() {
	w := &window{block: mem.GetBlock(), done: make(chan struct{})}
	w.unread = w.block[:min(s.end-s.next, mem.BlockSize-s.next%mem.BlockSize)]
	r := Range{s.next, w.unread}
	s.next, s.windows = r.end(), append(s.windows, w)
	go func() {
		defer close(w.done)
		w.err = s.file.Read(s.ctx, r)
	}()
}

// front returns a window with unread bytes.
func (s *stream) front() (*window, error) {
	for s.err == nil {
		for len(s.windows) < readAhead && s.next < s.end {
			s.fetch()
		}
		if len(s.windows) == 0 {
			return nil, io.EOF
		}
		w := s.windows[0]
		<-w.done
		s.err = w.err
		if s.err == nil && len(w.unread) > 0 {
			return w, nil
		}
		mem.PutBlock(w.block)
		s.windows = s.windows[1:]
	}
	return nil, s.err
}

func (s *stream) Read(p []byte) (int, error) {
	w, err := s.front()
	if err != nil {
		return 0, err
	}
	n := copy(p, w.unread)
	w.unread = w.unread[n:]
	return n, nil
}

// WriteTo hands over whole aligned blocks, which direct I/O takes without a copy.
func (s *stream) WriteTo(out io.Writer) (total int64, err error) {
	for {
		w, err := s.front()
		if err == io.EOF { //nolint:errorlint // only front's own EOF is the end
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := out.Write(w.unread)
		total, w.unread = total+int64(n), w.unread[n:]
		if err != nil {
			return total, err
		}
	}
}

func (s *stream) Close() error {
	s.cancel()
	for _, w := range s.windows {
		<-w.done
		mem.PutBlock(w.block)
	}
	s.windows, s.err = nil, io.ErrClosedPipe
	return nil
}

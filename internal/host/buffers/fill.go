package buffers

import (
	"context"
	"io"
	"sync"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Fill is how far the trainer has copied its state into a buffer. A
// blocking save writes behind it, so that the copy costs little time.
type Fill struct {
	data              []byte
	stopping, stopped chan struct{}

	mu      sync.Mutex
	filled  int64
	err     error
	changed chan struct{} // closed and replaced by each update
}

// StartFill takes the link's requests, which must be the trainer's reports, until Stop is called.
func (b *Buffer) StartFill(link *wire.Link) *Fill {
	f := &Fill{data: b.data, stopping: make(chan struct{}), stopped: make(chan struct{}), changed: make(chan struct{})}
	go func() {
		defer close(f.stopped)
		f.update(0, f.listen(link))
	}()
	return f
}

// Stop gives the link back.
func (f *Fill) Stop() {
	close(f.stopping)
	<-f.stopped
}

// listen returns nil once the buffer is full.
func (f *Fill) listen(link *wire.Link) error {
	for r := link.Receive(f.stopping); r != nil; r = link.Receive(f.stopping) {
		report, isReport := r.Args.(*wire.Filled)
		if !isReport {
			return r.Unexpected()
		}
		if report.Failure != nil {
			return report.Failure
		}
		f.update(report.Size, nil)
		if report.Size >= int64(len(f.data)) {
			return nil
		}
	}
	return wire.ErrGone
}

func (f *Fill) update(filled int64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.filled, f.err = max(f.filled, filled), err
	close(f.changed)
	f.changed = make(chan struct{})
}

// waitPast returns how far the buffer is filled, once that is beyond offset.
func (f *Fill) waitPast(ctx context.Context, offset int64) (int64, error) {
	for {
		f.mu.Lock()
		filled, err, changed := f.filled, f.err, f.changed
		f.mu.Unlock()
		if err != nil || filled > offset {
			return filled, err
		}
		if err := wait.For(ctx, changed); err != nil {
			return 0, err
		}
	}
}

// WaitForAll returns once the buffer is full.
func (f *Fill) WaitForAll(ctx context.Context) error {
	_, err := f.waitPast(ctx, int64(len(f.data))-1)
	return err
}

// Follow returns a writer that holds back slices of the buffer until they are filled.
func (f *Fill) Follow(ctx context.Context, next io.Writer) io.Writer { return follower{ctx, f, next} }

type follower struct {
	ctx  context.Context
	fill *Fill
	next io.Writer
}

func (w follower) Write(p []byte) (written int, err error) {
	start := offsetIn(w.fill.data, p)
	if start < 0 || start >= len(w.fill.data) {
		return w.next.Write(p)
	}
	for written < len(p) {
		filled, err := w.fill.waitPast(w.ctx, int64(start+written))
		if err != nil {
			return written, err
		}
		n, err := w.next.Write(p[written:min(int64(len(p)), filled-int64(start))])
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

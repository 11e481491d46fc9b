package buffers

import (
	"context"
	"io"
	"sync"

	"github.com/ckpt/ckpt/internal/host/wire"
)

// A Fill is how far the trainer has copied its state into a buffer that it has borrowed.
// A save writes behind it, so that the copy costs little time.
type Fill struct {
	data []byte
	// gone is closed after the trainer's last report.
	gone <-chan struct{}

	mu      sync.Mutex
	last    wire.Filled
	changed chan struct{} // closed and replaced by each report
}

// Fill returns that of the last Lend.
func (b *Buffer) Fill() *Fill { return b.fill.Load() }

func (b *Buffer) startFill() {
	b.fill.Store(&Fill{data: b.data, gone: b.gone, changed: make(chan struct{})})
}

// ListenTo makes the link's reports count toward the fill of the last Lend. Call it before any other method.
func (b *Buffer) ListenTo(link *wire.Link) {
	b.gone = link.Ended()
	b.startFill()
	link.OnFilled(func(report wire.Filled) { b.Fill().note(report) })
}

func (f *Fill) note(report wire.Filled) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last.Done || f.last.Failure != nil {
		return
	}
	report.Size = max(report.Size, f.last.Size)
	if report.Done {
		report.Size = int64(len(f.data))
	}
	f.last = report
	close(f.changed)
	f.changed = make(chan struct{})
}

// waitUntil returns the last report, once that is enough.
func (f *Fill) waitUntil(ctx context.Context, isEnough func(wire.Filled) bool) (wire.Filled, error) {
	for isGone := false; ; {
		f.mu.Lock()
		last, changed := f.last, f.changed
		f.mu.Unlock()
		switch {
		case last.Failure != nil:
			return last, last.Failure
		case last.Done || isEnough(last):
			return last, nil
		case isGone:
			return last, wire.ErrGone
		}
		select {
		case <-changed:
		case <-f.gone:
			isGone = true
		case <-ctx.Done():
			return last, context.Cause(ctx)
		}
	}
}

// WaitUntilDone returns nil once the trainer has filled the buffer, and vouches for the bytes.
func (f *Fill) WaitUntilDone(ctx context.Context) error {
	_, err := f.waitUntil(ctx, func(wire.Filled) bool { return false })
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
	start := int64(offsetIn(w.fill.data, p))
	if start < 0 || start >= int64(len(w.fill.data)) {
		return w.next.Write(p)
	}
	for written < len(p) {
		filled, err := w.fill.waitUntil(w.ctx, func(report wire.Filled) bool { return report.Size > start+int64(written) })
		if err != nil {
			return written, err
		}
		n, err := w.next.Write(p[written:min(int64(len(p)), filled.Size-start)])
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

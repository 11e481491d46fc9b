package agent

import (
	"context"
	"io"
	"sync"

	"github.com/ckpt/ckpt/internal/wait"
)

// A fill is how far the trainer has copied its state into the shared memory. A
// blocking save writes behind it, so that the copy costs little time.
type fill struct {
	memory *memory

	mu      sync.Mutex
	filled  int64
	err     error
	changed chan struct{} // closed and replaced by each update
}

func newFill(m *memory) *fill { return &fill{memory: m, changed: make(chan struct{})} }

// listen takes the trainer's reports until the last, or until stop is closed.
func (f *fill) listen(requests <-chan *request, stop <-chan struct{}) {
	for {
		var r *request
		select {
		case r = <-requests:
		case <-stop:
			return
		}
		var err error
		switch {
		case r == nil:
			err = errTrainerGone
		case r.Op != opFilled:
			err = usagef("%q came while the memory was being filled", r.Op)
		default:
			err = r.failed()
		}
		if err != nil {
			f.update(0, err)
			return
		}
		f.update(r.Size, nil)
		if r.Size >= int64(len(f.memory.data)) {
			return
		}
	}
}

func (f *fill) update(filled int64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.filled, f.err = max(f.filled, filled), err
	close(f.changed)
	f.changed = make(chan struct{})
}

// waitPast returns how far the memory is filled, once that is beyond offset.
func (f *fill) waitPast(ctx context.Context, offset int64) (int64, error) {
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

func (f *fill) waitForAll(ctx context.Context) error {
	_, err := f.waitPast(ctx, int64(len(f.memory.data))-1)
	return err
}

// follow returns a writer that holds back slices of the memory until they are filled.
func (f *fill) follow(ctx context.Context, next io.Writer) io.Writer { return follower{ctx, f, next} }

type follower struct {
	ctx  context.Context
	fill *fill
	next io.Writer
}

func (w follower) Write(p []byte) (written int, err error) {
	start, shared := offsetIn(w.fill.memory.data, p)
	if !shared {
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

package atomicfs

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/wait"
)

// A dead store takes the first bytes of every retry into its client's buffers, at once. So the
// bytes of a file that has started over count as progress only after this long.
const retryWarmUp = time.Second

// createWithProgress is FS.Create, which notes its progress.
func (t Tree) createWithProgress(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	var mutedUntil atomic.Pointer[time.Time]
	note := func() {
		if until := mutedUntil.Load(); until == nil || time.Now().After(*until) {
			wait.NoteProgress(ctx)
		}
	}
	isRetry := false
	err := t.FS.Create(wait.WithProgress(ctx, note), name, sizeHint, func(w io.Writer) error {
		if isRetry {
			mutedUntil.Store(new(time.Now().Add(retryWarmUp)))
		}
		isRetry = true
		return write(&notingWriter{next: w, note: note, limit: smallWrite})
	})
	if err == nil {
		wait.NoteProgress(ctx)
	}
	return err
}

// A huge Write is cut up, so that it does not look stuck. A fast disk needs large pieces.
const smallWrite, largeWrite = mem.BlockSize, 16 * mem.BlockSize

type notingWriter struct {
	next  io.Writer
	note  func()
	limit int
}

func (w *notingWriter) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		began := time.Now()
		n, err = w.next.Write(p[written:min(len(p), written+w.limit)])
		written += n
		if n > 0 {
			w.note()
		}
		if n == w.limit {
			w.limit = largeWrite
			if time.Since(began) > time.Second*time.Duration(n)/largeWrite {
				w.limit = smallWrite
			}
		}
	}
	return written, err
}

func (t Tree) removeWithProgress(ctx context.Context, name string) error {
	err := t.FS.Remove(ctx, name)
	if err == nil {
		wait.NoteProgress(ctx)
	}
	return err
}

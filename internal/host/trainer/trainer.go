// Package trainer is the host's view of the process that it serves: where its warnings and
// progress go, and its state as the parts of a checkpoint.
package trainer

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/host/buffers"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Trainer is the client of one connection.
type Trainer struct {
	*wire.Link
	Buffer *buffers.Buffer
	// Logger sends warnings to the trainer's own logging.
	Logger *slog.Logger
	// Abort gives up the connection's saves, loads and waits, now and from then on.
	Abort context.CancelCauseFunc

	// These are in Unix nanoseconds.
	lastMoved, lastReported atomic.Int64
}

// New gives fallback the warnings that the trainer cannot hear.
func New(link *wire.Link, buffer *buffers.Buffer, fallback *slog.Logger, abort context.CancelCauseFunc) *Trainer {
	onlyText := func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.TimeKey || attr.Key == slog.LevelKey {
			return slog.Attr{}
		}
		return attr
	}
	handler := slog.NewTextHandler(warningWriter{link, fallback}, &slog.HandlerOptions{Level: slog.LevelWarn, ReplaceAttr: onlyText})
	return &Trainer{Link: link, Buffer: buffer, Logger: slog.New(handler), Abort: abort}
}

// OpenStore returns a store that reports to the trainer.
func (t *Trainer) OpenStore(ctx context.Context, root wire.Path) (_ checkpoint.Store, closeFS func() error, _ error) {
	fsys, closeFS, err := fsurl.Open(ctx, string(root))
	if errors.Is(err, fs.ErrInvalid) {
		err = wire.AsUsage(err)
	}
	return checkpoint.Store{FS: fsys, Logger: t.Logger, Progress: t.noteProgress}, closeFS, err
}

// WhilePresent returns a context that also ends when the trainer has gone.
func (t *Trainer) WhilePresent(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		<-t.Ended()
		cancel(wire.ErrGone)
	}()
	return ctx
}

// IdleTime says how long ago a save or load last moved bytes.
func (t *Trainer) IdleTime() time.Duration { return time.Since(time.Unix(0, t.lastMoved.Load())) }

func (t *Trainer) noteProgress(p checkpoint.Progress) {
	const interval = 100 * time.Millisecond
	now := time.Now().UnixNano()
	t.lastMoved.Store(now)
	isDue := p.Done == p.Total || now-t.lastReported.Load() >= int64(interval)
	if isDue && t.ReportProgress(p.Done, p.Total) {
		t.lastReported.Store(now)
	}
}

// A warningWriter takes one line for each Write.
type warningWriter struct {
	link     *wire.Link
	fallback *slog.Logger
}

func (w warningWriter) Write(line []byte) (int, error) {
	text := strings.TrimPrefix(strings.TrimSpace(string(line)), slog.MessageKey+"=")
	if quoted, err := strconv.QuotedPrefix(text); err == nil {
		text = quoted[1:len(quoted)-1] + text[len(quoted):] // the escapes stay, for terminals
	}
	if wait.IsClosed(w.link.Ended()) || !w.link.Warn(text) {
		w.fallback.Warn(text)
	}
	return len(line), nil
}

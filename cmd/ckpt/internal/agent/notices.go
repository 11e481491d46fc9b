package agent

import (
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/wait"
)

// trainerLogger sends warnings to the trainer's own logging.
func (a *agent) trainerLogger() *slog.Logger {
	onlyText := func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.TimeKey || attr.Key == slog.LevelKey {
			return slog.Attr{}
		}
		return attr
	}
	return slog.New(slog.NewTextHandler(warningWriter{a}, &slog.HandlerOptions{Level: slog.LevelWarn, ReplaceAttr: onlyText}))
}

// A warningWriter takes one line for each Write.
type warningWriter struct{ *agent }

func (w warningWriter) Write(line []byte) (int, error) {
	text := strings.TrimPrefix(strings.TrimSpace(string(line)), slog.MessageKey+"=")
	if quoted, err := strconv.QuotedPrefix(text); err == nil {
		text = quoted[1:len(quoted)-1] + text[len(quoted):] // the escapes stay, for terminals
	}
	if wait.IsClosed(w.link.ended) || !w.link.notify(reply{Warning: text}) {
		w.Logger.Warn(text)
	}
	return len(line), nil
}

// progress follows the bytes that saves and loads move.
type progress struct {
	// reporting is set during a request that asked for notices.
	reporting atomic.Bool
	// These are in Unix nanoseconds.
	lastMoved, lastReported atomic.Int64
}

func (a *agent) noteProgress(p checkpoint.Progress) {
	const interval = 100 * time.Millisecond
	now := time.Now().UnixNano()
	a.progress.lastMoved.Store(now)
	due := p.Done == p.Total || now-a.progress.lastReported.Load() >= int64(interval)
	if due && a.progress.reporting.Load() {
		a.progress.lastReported.Store(now)
		a.link.notify(reply{Progress: &[2]int64{p.Done, p.Total}})
	}
}

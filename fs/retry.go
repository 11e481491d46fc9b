package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/internal/retryhook"
)

// Transient marks err as a failure that may pass by itself, such as a broken
// connection or a throttled request. A driver marks errors; [Retry] acts on them.
// Transient(nil) is nil.
func Transient(err error) error {
	if err == nil {
		return nil
	}
	return transientError{err}
}

// IsTransient reports whether err was marked by [Transient].
func IsTransient(err error) bool {
	return errors.As(err, new(transientError))
}

type transientError struct{ error }

func (e transientError) Unwrap() error { return e.error }

// RetryOptions tune [Retry].
type RetryOptions struct {
	// Timeout bounds the retries of one call. It counts from the first failure,
	// so a long transfer does not use it up. Zero means two minutes, which outlasts
	// a NameNode failover. A negative value means no retries.
	Timeout time.Duration
	// Logger, if set, gets a warning for every retry, in place of the logger of the
	// Saver or Store that made the call.
	Logger *slog.Logger
}

// loggerFor returns who hears of a call's retries, if anyone, and how often.
func (o RetryOptions) loggerFor(ctx context.Context) (logger *slog.Logger, interval time.Duration) {
	if o.Logger != nil {
		return o.Logger, 0
	}
	return retryhook.Logger(ctx), retryLogInterval
}

const (
	defaultRetryTimeout = 2 * time.Minute
	firstRetryPause     = 50 * time.Millisecond
	longestRetryPause   = 5 * time.Second
	retryLogInterval    = 15 * time.Second
)

// Retry returns an FS that repeats calls failing with a [Transient] error, after
// growing, randomized pauses, and resumes broken reads where they stopped. An
// error of Create's own write function is never retried. The result is a [DirFS]
// exactly when fsys is.
//
// An attempt whose reply was lost may have taken effect, so Create and Rename can
// fail with ErrExist or ErrNotExist because of their own work. A caller that must
// know who won reads the file back.
//
// Pauses double from 50 ms to 5 s, and vary at random by half of that. The logger of a Saver
// or Store hears of a call's first retry, and then of one every 15 seconds. A call returns as
// soon as its context ends, except that a driver may spend up to 5 seconds on removing a file
// that it was writing to a silent server.
func Retry(fsys FS, opts RetryOptions) FS {
	r := &retryFS{fsys, opts}
	if dirs, ok := fsys.(DirFS); ok {
		return &retryDirFS{r, dirs}
	}
	return r
}

// Do calls attempt until it succeeds, fails with an error that is not transient,
// or runs out of time; then the error is still transient. It is for work outside an
// FS, such as connecting to one.
func (o RetryOptions) Do(ctx context.Context, attempt func() error) error {
	err := attempt()
	if !IsTransient(err) {
		return err
	}
	deadline := time.Now().Add(cmp.Or(o.Timeout, defaultRetryTimeout))
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.MaxInterval, pauses.Multiplier = firstRetryPause, longestRetryPause, 2
	logger, logInterval := o.loggerFor(ctx)
	var logged time.Time
	for attempts := 1; IsTransient(err); attempts++ {
		left := time.Until(deadline)
		if left <= 0 {
			return fmt.Errorf("%w (gave up after attempt %d)", err, attempts)
		}
		pause := min(pauses.NextBackOff(), left)
		retryhook.Call(ctx, pause, err)
		if logger != nil && time.Since(logged) >= logInterval {
			logger.WarnContext(ctx, "retrying", "in", pause.Round(time.Millisecond), "error", err, "left", left.Round(time.Second))
			logged = time.Now()
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w while retrying: %w", ctx.Err(), err)
		case <-time.After(pause):
		}
		err = attempt()
	}
	return err
}

type retryFS struct {
	fsys FS
	opts RetryOptions
}

func (r *retryFS) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	var callerErr error
	err := r.opts.Do(ctx, func() error {
		var ownErr error
		err := r.fsys.Create(ctx, name, sizeHint, func(w io.Writer) error {
			watched := &watchedWriter{w: w}
			err := write(watched)
			if watched.err != nil {
				// The store failed first, whatever write made of that.
				return watched.err
			}
			ownErr = err
			return err
		})
		if ownErr != nil {
			callerErr = err
			return nil
		}
		return err
	})
	return cmp.Or(callerErr, err)
}

// A watchedWriter remembers its first error, which tells a failure of the store
// from a failure of whoever writes to it.
type watchedWriter struct {
	w   io.Writer
	err error
}

func (w *watchedWriter) Write(p []byte) (n int, err error) {
	if w.err == nil {
		n, w.err = w.w.Write(p)
	}
	return n, w.err
}

func (r *retryFS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	reader := &resumingReader{ctx: ctx, retry: r, name: name, offset: offset, left: length}
	if err := r.opts.Do(ctx, reader.connect); err != nil {
		return nil, err
	}
	return reader, nil
}

func (r *retryFS) Stat(ctx context.Context, name string) (entry Entry, err error) {
	err = r.opts.Do(ctx, func() error {
		entry, err = r.fsys.Stat(ctx, name)
		return err
	})
	return entry, err
}

func (r *retryFS) List(ctx context.Context, dir string) (entries []Entry, err error) {
	err = r.opts.Do(ctx, func() error {
		entries, err = r.fsys.List(ctx, dir)
		return err
	})
	return entries, err
}

func (r *retryFS) Remove(ctx context.Context, name string) error {
	return r.opts.Do(ctx, func() error { return r.fsys.Remove(ctx, name) })
}

func (r *retryFS) WriteFile(ctx context.Context, name string, data []byte) error {
	return r.opts.Do(ctx, func() error { return WriteFile(ctx, r.fsys, name, data) })
}

func (r *retryFS) AbortUploads(ctx context.Context, isAbandoned func(name string) bool) error {
	return r.opts.Do(ctx, func() error { return AbortUploads(ctx, r.fsys, isAbandoned) })
}

func (r *retryFS) ReadRate() int { return ReadRate(r.fsys) }

func (r *retryFS) String() string { return r.fsys.String() }

type retryDirFS struct {
	*retryFS
	dirs DirFS
}

func (r *retryDirFS) Mkdir(ctx context.Context, dir string) error {
	return r.opts.Do(ctx, func() error { return r.dirs.Mkdir(ctx, dir) })
}

func (r *retryDirFS) Rename(ctx context.Context, from, to string) error {
	return r.opts.Do(ctx, func() error { return r.dirs.Rename(ctx, from, to) })
}

// A resumingReader reopens the rest of its range when its stream breaks. Any
// progress restarts the retry timeout.
type resumingReader struct {
	ctx    context.Context
	retry  *retryFS
	name   string
	offset int64         // of the next byte
	left   int64         // negative to read to the end
	stream io.ReadCloser // nil after a break
	err    error         // final, once set
}

func (r *resumingReader) connect() error {
	stream, err := r.retry.fsys.Open(r.ctx, r.name, r.offset, r.left)
	if err == nil {
		r.stream = stream
	}
	return err
}

func (r *resumingReader) Read(p []byte) (n int, err error) {
	if r.err == nil && len(p) > 0 {
		r.err = r.retry.opts.Do(r.ctx, func() error {
			n, err = r.readOnce(p)
			return err
		})
	}
	return n, r.err
}

func (r *resumingReader) readOnce(p []byte) (int, error) {
	if r.stream == nil {
		if err := r.connect(); err != nil {
			return 0, err
		}
	}
	n, err := r.stream.Read(p)
	r.offset += int64(n)
	if r.left > 0 {
		r.left -= int64(n)
	}
	if IsTransient(err) {
		_ = r.stream.Close() // already broken
		r.stream = nil
		if n > 0 {
			return n, nil
		}
	}
	return n, err
}

func (r *resumingReader) Close() error {
	stream := r.stream
	r.stream, r.err = nil, iofs.ErrClosed
	if stream == nil {
		return nil
	}
	return stream.Close()
}

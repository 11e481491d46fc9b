package fs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/retryhook"
)

var errBlip = fs.Transient(errors.New("connection reset"))

// A shakyFS holds one file. Its first calls fail, and its streams break.
type shakyFS struct {
	data       string
	failures   int   // calls still to fail
	err        error // what they fail with
	breakAfter int   // bytes that one stream delivers, if positive
	calls      int
	streams    int // open now
}

func (s *shakyFS) call() error {
	s.calls++
	if s.failures > 0 {
		s.failures--
		return s.err
	}
	return nil
}

// Write is where a Create fails.
func (s *shakyFS) Write(p []byte) (int, error) {
	if err := s.call(); err != nil {
		return 0, err
	}
	s.data += string(p)
	return len(p), nil
}

func (s *shakyFS) Create(_ context.Context, _ string, _ int64, write func(io.Writer) error) error {
	s.data = ""
	return write(s)
}

func (s *shakyFS) Open(_ context.Context, _ string, offset, length int64) (io.ReadCloser, error) {
	if err := s.call(); err != nil {
		return nil, err
	}
	data := s.data[offset:]
	if length >= 0 {
		data = data[:length]
	}
	var stream io.Reader = strings.NewReader(data)
	if s.breakAfter > 0 && s.breakAfter <= len(data) {
		stream = io.MultiReader(strings.NewReader(data[:s.breakAfter]), iotest.ErrReader(errBlip))
	}
	s.streams++
	return shakyStream{iotest.DataErrReader(stream), s}, nil
}

type shakyStream struct {
	io.Reader
	owner *shakyFS
}

func (s shakyStream) Close() error { s.owner.streams--; return nil }

func (s *shakyFS) Stat(context.Context, string) (fs.Entry, error)   { return fs.Entry{}, s.call() }
func (s *shakyFS) List(context.Context, string) ([]fs.Entry, error) { return nil, s.call() }
func (s *shakyFS) Remove(context.Context, string) error             { return s.call() }
func (s *shakyFS) String() string                                   { return "shaky" }

type shakyDirFS struct{ *shakyFS }

func (s shakyDirFS) Mkdir(context.Context, string) error          { return s.call() }
func (s shakyDirFS) Rename(context.Context, string, string) error { return s.call() }

func TestRetryRepeatsOnlyTransientErrors(t *testing.T) {
	ctx := context.Background()
	for name, call := range map[string]func(fs.DirFS) error{
		"Create": func(f fs.DirFS) error {
			return f.Create(ctx, "a", 0, func(w io.Writer) error { _, err := io.WriteString(w, "x"); return err })
		},
		"Open":   func(f fs.DirFS) error { _, err := f.Open(ctx, "a", 0, -1); return err },
		"Stat":   func(f fs.DirFS) error { _, err := f.Stat(ctx, "a"); return err },
		"List":   func(f fs.DirFS) error { _, err := f.List(ctx, "a"); return err },
		"Remove": func(f fs.DirFS) error { return f.Remove(ctx, "a") },
		"Mkdir":  func(f fs.DirFS) error { return f.Mkdir(ctx, "a") },
		"Rename": func(f fs.DirFS) error { return f.Rename(ctx, "a", "b") },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log bytes.Buffer
				store := &shakyFS{failures: 3, err: fmt.Errorf("wrapped: %w", errBlip)}
				fsys := fs.Retry(shakyDirFS{store}, fs.RetryOptions{Logger: slog.New(slog.NewTextHandler(&log, nil))}).(fs.DirFS)
				require.NoError(t, call(fsys))
				require.Equal(t, 4, store.calls)
				require.Equal(t, 3, strings.Count(log.String(), "connection reset"))

				*store = shakyFS{failures: 3, err: fs.ErrExist}
				require.ErrorIs(t, call(fsys), fs.ErrExist)
				require.Equal(t, 1, store.calls)
			})
		})
	}
}

func TestRetryKeepsAnObjectStoreAnObjectStore(t *testing.T) {
	require.NotImplements(t, (*fs.DirFS)(nil), fs.Retry(&shakyFS{}, fs.RetryOptions{}))
}

func TestRetryGivesUpAtTheTimeout(t *testing.T) {
	for timeout, want := range map[time.Duration]time.Duration{0: 2 * time.Minute, time.Second: time.Second, -1: 0} {
		synctest.Test(t, func(t *testing.T) {
			store := &shakyFS{failures: 1000, err: errBlip}
			start := time.Now()
			_, err := fs.Retry(store, fs.RetryOptions{Timeout: timeout}).List(t.Context(), ".")
			require.ErrorIs(t, err, errBlip)
			require.True(t, fs.IsTransient(err), "a saver tells an outage by this")
			require.Equal(t, want, time.Since(start))
			require.Less(t, store.calls, 60, "pauses must grow")
		})
	}
}

func TestRetryWarnsTheContextsLoggerNowAndThen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		ctx := retryhook.WithLogger(t.Context(), slog.New(slog.NewTextHandler(&log, nil)))
		ctx = retryhook.WithLogger(ctx, nil)
		warnings := func(failures int, opts fs.RetryOptions) int {
			log.Reset()
			_ = fs.Retry(&shakyFS{failures: failures, err: errBlip}, opts).Remove(ctx, "a")
			return strings.Count(log.String(), "connection reset")
		}
		require.Equal(t, 0, warnings(0, fs.RetryOptions{}))
		require.Equal(t, 1, warnings(1, fs.RetryOptions{}))
		require.Equal(t, 1, warnings(5, fs.RetryOptions{}))
		require.InDelta(t, 7, warnings(1000, fs.RetryOptions{}), 1)
		require.Equal(t, 0, warnings(5, fs.RetryOptions{Logger: slog.New(slog.DiscardHandler)}))
	})
}

func TestRetryPausesAreRandom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		waits := map[time.Duration]bool{}
		for range 10 {
			start := time.Now()
			require.NoError(t, fs.Retry(&shakyFS{failures: 1, err: errBlip}, fs.RetryOptions{}).Remove(t.Context(), "a"))
			waits[time.Since(start)] = true
		}
		require.Greater(t, len(waits), 5)
	})
}

func TestRetryStopsWhenCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		err := fs.Retry(&shakyFS{failures: 1000, err: errBlip}, fs.RetryOptions{}).Remove(ctx, "a")
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "connection reset")
		require.Equal(t, time.Second, time.Since(start))
	})
}

func TestRetryTimeoutStartsAtTheFirstFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &shakyFS{failures: 1, err: errBlip}
		err := fs.Retry(store, fs.RetryOptions{}).Create(t.Context(), "a", 0, func(w io.Writer) error {
			time.Sleep(time.Hour)
			_, err := io.WriteString(w, "slow")
			return err
		})
		require.NoError(t, err)
		require.Equal(t, "slow", store.data)
	})
}

func TestRetryTellsTheStoresErrorsFromTheCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		err := fs.Retry(&shakyFS{}, fs.RetryOptions{}).Create(t.Context(), "a", 0, func(io.Writer) error {
			calls++
			return errBlip
		})
		require.ErrorIs(t, err, errBlip)
		require.Equal(t, 1, calls, "the caller's source failed, not this store")

		store := &shakyFS{failures: 1, err: errBlip}
		err = fs.Retry(store, fs.RetryOptions{}).Create(t.Context(), "a", 0, func(w io.Writer) error {
			_, _ = io.WriteString(w, "head ")
			if _, err := io.WriteString(w, "tail"); err != nil {
				return errors.New("an encoder that hides the cause")
			}
			return nil
		})
		require.NoError(t, err)
		require.Equal(t, "head tail", store.data)
	})
}

func TestRetryResumesReads(t *testing.T) {
	const data = "abcdefghijklmnopqrstuvwxyz"
	for breakAfter := 1; breakAfter <= len(data); breakAfter++ {
		for length, want := range map[int64]string{-1: data[2:], 0: "", 12: data[2:14]} {
			store := &shakyFS{data: data, breakAfter: breakAfter}
			r, err := fs.Retry(store, fs.RetryOptions{}).Open(t.Context(), "a", 2, length)
			require.NoError(t, err)
			require.NoError(t, iotest.TestReader(r, []byte(want)))
			require.NoError(t, r.Close())
			require.Zero(t, store.streams)
		}
	}
}

func TestRetryNeverEndsABrokenReadCleanly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &shakyFS{data: "abcdef", breakAfter: 3}
		r, err := fs.Retry(store, fs.RetryOptions{}).Open(t.Context(), "a", 0, -1)
		require.NoError(t, err)
		defer r.Close()
		store.failures, store.err = 1000, errBlip
		got, err := io.ReadAll(r)
		require.ErrorIs(t, err, errBlip)
		require.Equal(t, "abc", string(got))
	})
}

package server_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
)

type retryCounter struct{ atomic.Int64 }

func (c *retryCounter) Write(line []byte) (int, error) {
	c.Add(int64(strings.Count(string(line), "msg=retrying")))
	return len(line), nil
}

func TestRetriesAreLogged(t *testing.T) {
	var failNext atomic.Pointer[string]
	shaky := fstest.Intercept(memfs.NewBucket(), func(_ context.Context, call fstest.Call) error {
		if name := failNext.Load(); name != nil && strings.Contains(call.Name, *name) && failNext.CompareAndSwap(name, nil) {
			return fs.Transient(errors.New("connection reset"))
		}
		return nil
	})
	var retries retryCounter
	opts := summing(ps.Async, 1)
	opts.Logger = slog.New(slog.NewTextHandler(&retries, nil))

	failNext.Store(new("."))
	job := jobtest.StartOn(t, fs.Retry(shaky, fs.RetryOptions{}), 1, opts)
	require.EqualValues(t, 1, retries.Load(), "in the first load")

	failNext.Store(new("claims"))
	c := job.Dial(0)
	jobtest.Load(t, c)
	require.EqualValues(t, 2, retries.Load(), "in Open")

	failNext.Store(new("/dense/"))
	require.NoError(t, pushOnes(t, c))
	require.NoError(t, job.Terminate(0))
	require.EqualValues(t, 3, retries.Load(), "in a save")
}

package checkpoint_test

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
)

const (
	requestTime = 20 * time.Millisecond
	keysPerPage = 1000
)

// A distantBucket makes each call cost, in virtual time, the requests that fs/blob sends
// to S3 for it.
type distantBucket struct {
	*memfs.Bucket
	reads, writes requestQueue
}

// newDistantBucket applies S3's limits, if any, to the whole root as one prefix. That is
// the worst case: S3 splits a busy prefix in time.
func newDistantBucket(hasLimits bool) *distantBucket {
	b := &distantBucket{Bucket: memfs.NewBucket()}
	if hasLimits {
		b.reads.gap, b.writes.gap = time.Second/5500, time.Second/3500
	}
	return b
}

func (b *distantBucket) requests() int64 { return b.reads.count.Load() + b.writes.count.Load() }

// A requestQueue serves one key every gap, in the order of arrival.
type requestQueue struct {
	gap   time.Duration
	count atomic.Int64

	mu     sync.Mutex
	freeAt time.Time
}

func (q *requestQueue) send(keys int) {
	q.count.Add(1)
	q.mu.Lock()
	queued := max(0, time.Until(q.freeAt)) + time.Duration(keys)*q.gap
	q.freeAt = time.Now().Add(queued)
	q.mu.Unlock()
	time.Sleep(queued + requestTime)
}

func (b *distantBucket) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	b.writes.send(1)
	return b.Bucket.Create(ctx, name, sizeHint, write)
}

func (b *distantBucket) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	b.reads.send(1)
	return b.Bucket.Open(ctx, name, offset, length)
}

func (b *distantBucket) Stat(ctx context.Context, name string) (fs.Entry, error) {
	b.reads.send(1)
	entry, err := b.Bucket.Stat(ctx, name)
	if entry.IsDir || errors.Is(err, fs.ErrNotExist) {
		b.reads.send(1) // a listing finds a folder
	}
	return entry, err
}

func (b *distantBucket) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	b.reads.send(1)
	entries, err := b.Bucket.List(ctx, dir)
	if len(entries) == 0 {
		b.reads.send(1) // it might be a file
	}
	for left := len(entries) - keysPerPage; left > 0; left -= keysPerPage {
		b.reads.send(1)
	}
	return entries, err
}

// Remove lists a page and deletes it in one request, in which each key counts as a write.
func (b *distantBucket) Remove(ctx context.Context, name string) error {
	keys := 0
	_ = fs.Walk(ctx, b.Bucket, name, func(_ string, entry fs.Entry) error { // fails for a file
		if !entry.IsDir {
			keys++
		}
		return nil
	})
	if keys == 0 {
		b.reads.send(1)
	}
	for ; keys > 0; keys -= keysPerPage {
		b.reads.send(1)
		b.writes.send(min(keys, keysPerPage))
	}
	b.writes.send(1)
	return b.Bucket.Remove(ctx, name)
}

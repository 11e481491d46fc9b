package cache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// A writer's fetches lie in a folder with this prefix, beside those of the ranks.
const fetchesPrefix = "fetched-"

var errNotShared = errors.New("the range is not shared")

// fetches lets the ranks of one host take each range from the store once. The first
// rank that wants a range locks a file and fills it, and the others wait and read that.
//
// Nothing here is synced or trusted. The reader checks every byte, and goes to the store
// itself after any failure.
type fetches struct {
	dir string
	// ownDir names the files that this rank reads directly, or is empty.
	ownDir   string
	patience time.Duration
	// hasFailed ends the sharing, so that a full disk or a stalled rank costs only once.
	hasFailed atomic.Bool
}

// ShareFetches returns nil if no other rank of this writer uses the cache folder. A rank
// waits no longer than patience for another's fetch.
//
// isSameWorld says that as many ranks load as have saved. A rank's own files are then
// mostly shards that nobody else wants, so it does not share those.
func (c *Cache) ShareFetches(isSameWorld bool, patience time.Duration) chunk.Shortcut {
	rootDir, ownDir := filepath.Split(c.disk.String())
	entries, _ := os.ReadDir(rootDir) // an unusable folder shares nothing
	isNeighbour := func(entry os.DirEntry) bool {
		_, err := os.Stat(filepath.Join(rootDir, entry.Name(), writerFile(c.owner)))
		return err == nil && entry.Name() != ownDir
	}
	if !slices.ContainsFunc(entries, isNeighbour) {
		return nil
	}
	f := &fetches{dir: filepath.Join(rootDir, fetchesPrefix+c.owner.Writer), patience: patience}
	if isSameWorld {
		f.ownDir = "/" + ownDir + "/"
	}
	return f.open
}

// RemoveFetches frees what any load has fetched. A load that is still running only
// fetches some of it again.
func (c *Cache) RemoveFetches() {
	rootDir := filepath.Dir(c.disk.String())
	entries, _ := os.ReadDir(rootDir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), fetchesPrefix) {
			_ = os.RemoveAll(filepath.Join(rootDir, entry.Name())) // or the next load does
		}
	}
}

// open returns a range of a file in store, by way of the host's copy.
func (f *fetches) open(ctx context.Context, store fs.FS, name string, offset, length int64) (io.ReadCloser, error) {
	if f.hasFailed.Load() || f.ownDir != "" && strings.Contains(name, f.ownDir) {
		return nil, errNotShared
	}
	key := fmt.Sprintf("%x", format.ChecksumOf(fmt.Appendf(nil, "%d %d %s", offset, length, name)))
	err := f.fetchOnce(ctx, filepath.Join(f.dir, key), length, func() (io.ReadCloser, error) {
		return store.Open(ctx, name, offset, length)
	})
	if err != nil {
		// A reader that is closed early cancels its reads, which says nothing of the others.
		if ctx.Err() == nil {
			f.hasFailed.Store(true)
		}
		return nil, err
	}
	return os.Open(filepath.Join(f.dir, key))
}

// fetchOnce returns once the file at name has length bytes. A shorter one is being
// filled if it is locked, and otherwise was left by a rank that failed or died.
func (f *fetches) fetchOnce(ctx context.Context, name string, length int64, open func() (io.ReadCloser, error)) (err error) {
	if err := os.MkdirAll(f.dir, 0o777); err != nil {
		return err
	}
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }() // which unlocks it
	if err := f.lock(ctx, file); err != nil {
		return err
	}
	if info, err := file.Stat(); err != nil || info.Size() == length {
		return err
	}
	source, err := open()
	if err != nil {
		return err
	}
	defer source.Close()
	if _, err := io.CopyN(file, source, length); err != nil {
		return errors.Join(err, file.Truncate(0))
	}
	return nil
}

// lock polls, because a blocking flock could not be cancelled.
func (f *fetches) lock(ctx context.Context, file *os.File) error {
	began := time.Now()
	for {
		err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		waited := time.Since(began)
		if !errors.Is(err, syscall.EWOULDBLOCK) || waited > f.patience {
			return err
		}
		if err := wait.Sleep(ctx, time.Millisecond+waited/16); err != nil {
			return err
		}
	}
}

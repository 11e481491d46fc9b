package hdfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"path"
	"time"

	"github.com/cenkalti/backoff/v5"
	gohdfs "github.com/colinmarc/hdfs/v2"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// maxWrite bounds what the client is given at once, since it copies all of it.
	maxWrite = 256 << 10
	// cleanupTime bounds the removal of a failed file, which outlasts the context by
	// at most a second.
	cleanupTime = 5 * time.Second
	// usualCloseTime is how long a close just waits, to spare the NameNode calls it would refuse.
	usualCloseTime = 500 * time.Millisecond
)

// Create implements [fs.FS]. The name is taken at once, and the file grows under
// it. A failed file is removed unless the NameNode is out of reach.
func (f *FS) Create(ctx context.Context, name string, _ int64, write func(io.Writer) error) error {
	s, target, err := f.begin(ctx, name)
	if err != nil {
		return f.pathError("create", name, err)
	}
	defer s.release()
	w := &writer{
		fsys: f, session: s, name: name, target: target,
		blockSize: cmp.Or(f.settings.blockSize, s.defaults.BlockSize),
	}
	if err := w.create(); err != nil {
		return w.fail(err)
	}
	defer w.discardUnlessComplete(ctx)
	if err := w.identify(); err != nil {
		return w.fail(err)
	}
	// Our own failure comes first: write may have dropped or reworded it.
	if err := write(w); err != nil || w.err != nil {
		return cmp.Or(w.err, err)
	}
	return w.fail(w.finish())
}

// A writer is a file being created.
type writer struct {
	fsys      *FS
	session   *session
	name      string
	target    string
	blockSize int64

	file     *gohdfs.FileWriter
	id       uint64 // the file's inode; 0 until known
	size     int64
	complete bool
	// err is the first failure. The client forgets some, and would go on to close
	// a file with bytes missing.
	err error
}

func (w *writer) create() (err error) {
	settings := w.fsys.settings
	replication := cmp.Or(settings.replication, w.session.defaults.Replication)
	create := func() error {
		w.file, err = w.session.client.CreateFile(w.target, replication, w.blockSize, 0o666&^settings.umask)
		return err
	}
	if err := create(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := w.fsys.mkdir(w.session, path.Dir(w.target)); err != nil {
		return err
	}
	return create()
}

func (w *writer) identify() error {
	info, err := w.session.client.Stat(w.target)
	if err == nil {
		w.id = fileID(info)
	}
	return err
}

// Write syncs each block as it fills, because a sync covers only the open block.
// It never passes on an empty write, after which the file could not be closed.
func (w *writer) Write(p []byte) (written int, err error) {
	for w.err == nil && written < len(p) {
		room := w.blockSize - w.size%w.blockSize
		piece := p[written:][:min(int64(len(p)-written), room, maxWrite)]
		n, err := w.file.Write(piece)
		written += n
		w.size += int64(n)
		w.fsys.garbage.wrote(n)
		if err == nil && int64(n) == room {
			err = w.file.Sync()
		}
		_ = w.fail(err)
	}
	return written, w.err
}

// finish syncs and closes the file, and checks that the NameNode has all of it
// under its name. A writer is not told when its file is renamed.
func (w *writer) finish() error {
	if err := cmp.Or(w.session.interrupted(), w.file.Sync()); err != nil {
		return err
	}
	if err := w.close(); err != nil {
		return err
	}
	info, err := w.session.client.Stat(w.target)
	switch {
	case err != nil:
		return err
	case fileID(info) != w.id:
		return fmt.Errorf("%w: %w", errReplaced, fs.ErrExist)
	case info.Size() != w.size:
		return fmt.Errorf("the NameNode has %d of %d bytes", info.Size(), w.size)
	}
	w.complete = true
	return nil
}

// close waits until the DataNodes have reported the last block to the NameNode.
func (w *writer) close() error {
	delays := &backoff.ExponentialBackOff{InitialInterval: time.Millisecond, Multiplier: 2, MaxInterval: time.Second}
	unclosed, start := *w.file, time.Now()
	_, err := backoff.Retry(w.session.ctx, func() (struct{}, error) {
		err := w.file.Close()
		// The client names the last block only in its first Close, which the NameNode
		// ignores while the block before is unreported. A copy from before that Close
		// names it again. It is refused, harmlessly, if the first one did count.
		if gohdfs.IsErrReplicating(err) && time.Since(start) > usualCloseTime {
			again := unclosed
			againErr := again.Close()
			if againErr == nil {
				err = nil
			}
		}
		if err != nil && !gohdfs.IsErrReplicating(err) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(delays), backoff.WithMaxElapsedTime(w.fsys.settings.timeout))
	return err
}

// fail records err, which may be nil, and returns the first failure.
func (w *writer) fail(err error) error {
	if w.err == nil {
		w.err = w.fsys.pathError("create", w.name, w.session.explain(err))
	}
	return w.err
}

// discardUnlessComplete removes a failed file, but not another that has taken
// its name. Either way, later writes fail.
func (w *writer) discardUnlessComplete(ctx context.Context) {
	w.err = w.fsys.pathError("create", w.name, iofs.ErrClosed)
	if w.complete {
		return
	}
	// Closing the session ends its lease renewals and keeps Abandon, called only
	// to stop the client's goroutines, from waiting on the network.
	w.session.close()
	_ = w.file.Abandon()

	ctx, stop := wait.WithLinger(ctx)
	defer stop()
	ctx, cancel := context.WithTimeout(wait.Linger(ctx), cleanupTime)
	defer cancel()
	_ = w.fsys.do(ctx, "remove", w.name, func(s *session, target string) error {
		info, err := s.client.Stat(target)
		if err != nil || fileID(info) != w.id && (w.id != 0 || info.Size() > 0) {
			return err
		}
		return s.client.Remove(target)
	})
}

func fileID(info iofs.FileInfo) uint64 {
	return info.Sys().(*gohdfs.FileStatus).GetFileId()
}

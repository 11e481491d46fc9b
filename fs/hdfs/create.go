package hdfs

import (
	"cmp"
	"context"
	"crypto/cipher"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"path"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// cleanupTime bounds the removal of a failed file, which outlasts the context by at
// most a second.
const cleanupTime = 5 * time.Second

// Create implements [fs.FS]. The name is taken at once, and the file grows under
// it. A failed file is removed unless the NameNode is out of reach.
func (f *FS) Create(ctx context.Context, name string, _ int64, write func(io.Writer) error) error {
	s, target, err := f.begin(ctx, name)
	if err != nil {
		return f.pathError("create", name, err)
	}
	defer s.release()
	if s.packet == nil {
		s.packet = newPacket()
	}
	w := &writer{
		openFile: openFile{session: s, shunned: &f.shunned, path: target, replication: cmp.Or(f.settings.replication, s.defaults.Replication)},
		fsys:     f, name: name, packet: s.packet,
		blockSize: cmp.Or(f.settings.blockSize, s.defaults.BlockSize),
	}
	created, err := w.create()
	if err != nil {
		return w.fail(err)
	}
	defer w.discardUnlessFinished(ctx)
	if err := w.identify(created); err != nil {
		return w.fail(err)
	}
	// Our own failure comes first: write may have dropped or reworded it.
	if err := write(w); err != nil || w.err != nil {
		return cmp.Or(w.err, err)
	}
	return w.fail(w.finish())
}

// A writer cuts a new file into packets and blocks.
type writer struct {
	openFile
	fsys      *FS
	name      string
	blockSize int64
	cipher    cipher.Stream // nil outside an encryption zone

	packet   packet    // holds what is yet to be sent
	pipeline *pipeline // nil between blocks
	size     int64
	finished bool
	err      error // the first failure
}

func (w *writer) create() (*gohdfs.FileWriter, error) {
	create := func() (*gohdfs.FileWriter, error) {
		return w.session.client.CreateFile(w.path, w.replication, w.blockSize, 0o666&^w.fsys.settings.umask)
	}
	if created, err := create(); !errors.Is(err, fs.ErrNotExist) {
		return created, err
	}
	if err := w.fsys.mkdir(w.session, path.Dir(w.path)); err != nil {
		return nil, err
	}
	return create()
}

// identify learns the new file's inode, and how it must be written.
func (w *writer) identify(created *gohdfs.FileWriter) error {
	info, err := w.session.client.Stat(w.path)
	if err != nil {
		return err
	}
	w.id = fileID(info)
	w.cipher, err = newCipher(created, info)
	return cmp.Or(err, checkReplicated(info))
}

func (w *writer) Write(p []byte) (written int, err error) {
	for w.err == nil && written < len(p) {
		room := int(min(w.blockSize-w.size%w.blockSize, int64(cap(w.packet)-len(w.packet))))
		piece := p[written:][:min(len(p)-written, room)]
		w.packet = append(w.packet, piece...)
		written += len(piece)
		w.size += int64(len(piece))
		if len(piece) == room {
			_ = w.fail(w.flush(w.size%w.blockSize == 0))
		}
	}
	return written, w.err
}

// flush sends what is buffered, and then perhaps finishes the block.
func (w *writer) flush(endsBlock bool) (err error) {
	if data := w.packet.data(); len(data) > 0 {
		if w.pipeline == nil {
			w.pipeline, err = w.startBlock()
			if err != nil {
				return err
			}
		}
		if w.cipher != nil {
			w.cipher.XORKeyStream(data, data)
		}
		if err := w.pipeline.send(w.packet); err != nil {
			return err
		}
		w.packet = w.packet[:headerRoom]
	}
	if endsBlock && w.pipeline != nil {
		w.last, err = w.pipeline.finish()
		w.pipeline.close()
		w.pipeline = nil
	}
	return err
}

// finish closes the file, and checks that the NameNode has all of it under its name.
// A writer is not told when its file is renamed.
func (w *writer) finish() error {
	if err := w.session.interrupted(); err != nil {
		return err
	}
	if err := w.flush(true); err != nil {
		return err
	}
	if err := w.complete(); err != nil {
		return err
	}
	info, err := w.session.client.Stat(w.path)
	switch {
	case err != nil:
		return err
	case fileID(info) != w.id:
		return fmt.Errorf("%w: %w", errReplaced, fs.ErrExist)
	case info.Size() != w.size:
		return fmt.Errorf("the NameNode has %d of %d bytes", info.Size(), w.size)
	}
	w.finished = true
	return nil
}

// fail records err, which may be nil, and returns the first failure.
func (w *writer) fail(err error) error {
	if w.err == nil {
		w.err = w.fsys.pathError("create", w.name, w.session.explain(err))
	}
	return w.err
}

// discardUnlessFinished removes a failed file, but not another that has taken
// its name. Either way, later writes fail.
func (w *writer) discardUnlessFinished(ctx context.Context) {
	w.err = w.fsys.pathError("create", w.name, iofs.ErrClosed)
	if w.finished {
		return
	}
	w.session.close() // which ends the pipeline and the renewals of the lease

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

func fileID(info iofs.FileInfo) uint64 { return statusOf(info).GetFileId() }

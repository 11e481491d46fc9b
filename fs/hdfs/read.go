package hdfs

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	iofs "io/fs"
	"syscall"

	gohdfs "github.com/colinmarc/hdfs/v2"

	"github.com/ckpt/ckpt/fs"
)

// Open implements [fs.FS]. Each reader has connections of its own, so ranges of
// one file are read in parallel. ctx covers the reads too.
func (f *FS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	if offset < 0 {
		return nil, f.pathError("read", name, fs.ErrInvalid)
	}
	s, target, err := f.begin(ctx, name)
	if err != nil {
		return nil, f.pathError("read", name, err)
	}
	r := &reader{fsys: f, session: s, name: name}
	if err := r.open(target, offset, length); err != nil {
		return nil, r.end(err)
	}
	return r, nil
}

// A reader is a range of a file. It holds a session until the range ends, fails
// or is closed.
type reader struct {
	fsys    *FS
	session *session
	name    string

	file      *gohdfs.FileReader
	buffered  *bufio.Reader // the client reconnects over and over for tiny reads
	remaining int64
	err       error // what every further Read returns
}

func (r *reader) open(target string, offset, length int64) (err error) {
	r.file, err = r.session.client.Open(target)
	if err != nil {
		return err
	}
	info := r.file.Stat()
	if info.IsDir() {
		return syscall.EISDIR
	}
	if err := checkReplicated(info); err != nil {
		return err
	}
	r.remaining = max(info.Size()-offset, 0)
	if length >= 0 {
		r.remaining = min(r.remaining, length)
	}
	if r.remaining == 0 {
		return nil
	}
	if _, err := r.file.Seek(offset, io.SeekStart); err != nil {
		return err
	}
	// The client looks up the blocks, by name, at the first read. Do that now, and
	// make sure that they belong to the file whose size we have.
	if _, err := r.file.Read(nil); err != nil {
		return err
	}
	again, err := r.session.client.Stat(target)
	if err != nil {
		return err
	}
	if fileID(again) != fileID(info) {
		return errReplaced
	}
	readNoFurther(r.file, offset+r.remaining)
	r.buffered = bufio.NewReader(r.file)
	return nil
}

func (r *reader) Read(p []byte) (n int, err error) {
	if r.err != nil {
		return 0, r.err
	}
	if r.remaining > 0 {
		if err := r.session.interrupted(); err != nil {
			return 0, r.end(err)
		}
		n, err = r.buffered.Read(p[:min(int64(len(p)), r.remaining)])
		r.remaining -= int64(n)
	}
	switch {
	case r.remaining == 0:
		return n, r.end(nil)
	case errors.Is(err, io.EOF):
		return n, r.end(io.ErrUnexpectedEOF)
	case err != nil:
		return n, r.end(err)
	}
	return n, nil
}

func (r *reader) Close() error {
	if r.err == nil {
		_ = r.end(nil)
	}
	r.err = r.fsys.pathError("read", r.name, iofs.ErrClosed)
	return nil
}

// end releases the session and returns what err means to the caller: io.EOF if
// it is nil.
func (r *reader) end(err error) error {
	r.err = cmp.Or(r.fsys.pathError("read", r.name, r.session.explain(err)), io.EOF)
	if r.file != nil {
		_ = r.file.Close() // nothing is lost by closing a reader
	}
	r.session.release()
	return r.err
}

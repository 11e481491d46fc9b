package chunk

import (
	"bytes"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/wait"
)

const parallelRequests = 12

// A Reader bounds and meters the reads of one operation, over all its files.
type Reader struct {
	requests *semaphore.Weighted
	queued   atomic.Int64 // bytes that no request has asked for yet
	meter    *Meter
	shortcut Shortcut
}

// A Shortcut opens a range of a file in store by a cheaper way than store's own Open.
type Shortcut func(ctx context.Context, store fs.FS, name string, offset, length int64) (io.ReadCloser, error)

func openDirectly(ctx context.Context, store fs.FS, name string, offset, length int64) (io.ReadCloser, error) {
	return store.Open(ctx, name, offset, length)
}

// NewReader returns a Reader that reports to meter, and tries shortcut before the store. Either may be nil.
func NewReader(meter *Meter, shortcut Shortcut) *Reader {
	return &Reader{requests: semaphore.NewWeighted(parallelRequests), meter: meter, shortcut: shortcut}
}

// A Folder holds the objects of one checkpoint.
type Folder struct {
	FS  fs.FS
	Dir string
}

// A Home says where a checkpoint's objects are, and those of its ancestors.
type Home struct {
	// UUID is the checkpoint's own.
	UUID string
	// Locate returns the folder of the checkpoint with a UUID.
	Locate func(id string) Folder
	// Copies holds nearer folders to try first, by UUID.
	Copies map[string]Folder
}

// A File is a stored file, open for reading. It is safe for concurrent use.
type File struct {
	reader      *Reader
	home        *Home
	record      *format.File
	sizeChecked atomic.Bool
	// share has the checksums of an abridged file, which is its index-th.
	share *Share
	index int
}

func (r *Reader) file(home *Home, record *format.File) *File {
	return &File{reader: r, home: home, record: record}
}

// Name returns the name that the file was saved under.
func (f *File) Name() string { return string(f.record.Name) }

// Size returns the file's length as it was written.
func (f *File) Size() int64 { return f.record.Content().Size }

// HasSameContent reports whether two files hold the same bytes, reading neither.
func (f *File) HasSameContent(other *File) bool {
	return bytes.Equal(f.record.ContentFingerprint(), other.record.ContentFingerprint())
}

// A Range is a part of a file and the memory to read it into.
type Range struct {
	Offset int64
	Data   []byte
}

func (r Range) end() int64 { return r.Offset + int64(len(r.Data)) }

// Read fills the ranges in parallel, fetching only the chunks that they touch, each once.
func (f *File) Read(ctx context.Context, ranges ...Range) error {
	for _, r := range ranges {
		if r.Offset < 0 || r.Offset > f.Size()-int64(len(r.Data)) {
			return f.errOutOfRange(r.Offset, int64(len(r.Data)))
		}
	}
	if f.record.IsAbridged() {
		files, err := f.share.unabridgedFiles(ctx, f.home.UUID+"/"+f.record.Path)
		if err != nil {
			return err
		}
		f = files[f.index]
	}
	spans := f.planSpans(ranges)
	queue := f.reader.enqueue(spans)
	defer queue.discard()
	return parallel.Each(ctx, parallelRequests, min(len(spans), parallelRequests), func(ctx context.Context, _ int) (err error) {
		for isLast := false; !isLast && err == nil; {
			isLast, err = f.readNext(ctx, queue)
		}
		return err
	})
}

// readNext waits for its turn, and only then decides how much to ask for.
func (f *File) readNext(ctx context.Context, queue *queue) (isLast bool, _ error) {
	if err := f.reader.requests.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer f.reader.requests.Release(1)
	spans, isLast := queue.next()
	if spans == nil {
		return true, nil
	}
	return isLast, f.readNearest(ctx, spans)
}

func (f *File) errOutOfRange(offset, length int64) error {
	return incompatible.Errorf("%q has %d bytes, too few to read %d at offset %d", f.Name(), f.Size(), length, offset)
}

func (f *File) readNearest(ctx context.Context, spans request) error {
	s := spans[0]
	// The manifest's checksums vouch for a copy, and the store makes up for a bad one.
	if folder, ok := f.home.Copies[s.object.UUID]; ok {
		if err := f.readSpans(ctx, openDirectly, folder, spans); err == nil {
			return nil
		}
	}
	stored := f.home.Locate(s.object.UUID)
	if f.reader.shortcut != nil && len(s.chunks) > 0 {
		// Only the store can prove damage, but an outage need not be waited out twice.
		if err := f.readSpans(ctx, f.reader.shortcut, stored, spans); err == nil || fs.IsTransient(err) {
			return err
		}
	}
	if err := f.checkSize(ctx); err != nil {
		return err
	}
	return f.readSpans(ctx, openDirectly, stored, spans)
}

// checkSize notices what checksums cannot: a missing empty file, or added bytes.
func (f *File) checkSize(ctx context.Context) error {
	if f.sizeChecked.Load() {
		return nil
	}
	folder := f.home.Locate(f.home.UUID)
	name := path.Join(folder.Dir, f.record.Path)
	entry, err := folder.FS.Stat(ctx, name)
	err = format.CheckStat(name, f.record.Size, entry, err)
	f.sizeChecked.Store(err == nil)
	return err
}

// Verify reads the files whole, and returns one error for each that is damaged. err
// is for whatever kept it from finding out.
func Verify(ctx context.Context, files []*File) (damage []error, err error) {
	for _, file := range files {
		file.reader.meter.Expect(file.Size())
	}
	damage = make([]error, len(files))
	err = parallel.Each(ctx, ParallelFiles, len(files), func(ctx context.Context, i int) error {
		err := files[i].CopyTo(ctx, io.Discard)
		if errors.Is(err, format.ErrCorrupt) {
			damage[i], err = err, nil
		}
		return err
	})
	return slices.DeleteFunc(damage, func(err error) bool { return err == nil }), err
}

// A Put stores one object under name. write may be called more than once.
type Put func(ctx context.Context, name string, size int64, write func(io.Writer) error) error

// CopyObjects verifies the objects of m, which lie in from, while it hands them to
// put. Packed files stay packed.
func (r *Reader) CopyObjects(ctx context.Context, m *format.Manifest, from Folder, put Put) error {
	home := &Home{UUID: m.UUID, Locate: func(string) Folder { return from }}
	var files []*File
	for i := range m.Shares {
		files = append(files, r.storedShare(home, m, &m.Shares[i]).Objects()...)
	}
	return parallel.Each(ctx, ParallelFiles, len(files), func(ctx context.Context, i int) error {
		file := files[i]
		// A retry reads the file again, so only what put achieves is progress.
		return put(ctx, file.record.Path, file.Size(), func(w io.Writer) error { return file.CopyTo(wait.WithoutProgress(ctx), w) })
	})
}

// Package blob is an [fs.FS] on an object store: S3, Google Cloud Storage, Azure
// Blob Storage, or any bucket of gocloud.dev/blob. The build tag ckpt_slim leaves out
// the drivers for Google and Azure.
//
// Every Create is conditional, so the store must honour If-None-Match or its
// equivalent. Failures that may pass are marked [fs.Transient]; wrap the FS in
// [fs.Retry] to act on that, as package fsurl does.
//
// Names must be UTF-8 without control characters, because object stores refuse
// or rewrite others.
//
// # Other drivers
//
// To plug in a store, implement gocloud.dev's driver.Bucket and register it with
// blob.DefaultURLMux().RegisterBucket. The driver must:
//
//   - honour WriterOptions.IfNotExist atomically, failing with FailedPrecondition;
//   - publish nothing when a writer's context is cancelled;
//   - fail a listing if the bucket is missing;
//   - report what is worth retrying as Internal, ResourceExhausted, DeadlineExceeded,
//     a network error or fs.Transient;
//   - keep credentials out of its errors.
//
// Such a driver does its own buffering, so the memory bounds of S3 do not hold for it. Each
// key is deleted with a request of its own. Ranks poll it within S3's 5,500 reads a second.
package blob

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"iter"
	"math"
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	cdk "gocloud.dev/blob"

	"github.com/ckpt/ckpt/fs"
)

// Options tune an FS.
type Options struct {
	// Timeout is how long a server may stay silent before a call fails. It does not
	// limit a transfer that is moving. The default is one minute. It applies to S3, and
	// to GCS and Azure where [Open] makes the client.
	Timeout time.Duration
}

func (o Options) timeout() time.Duration { return cmp.Or(o.Timeout, time.Minute) }

// An FS is a bucket, or the part of one below a prefix. It is not an [fs.DirFS].
type FS struct {
	bucket *cdk.Bucket
	store  store
	name   string
}

var _ fs.FS = (*FS)(nil)

// New returns an FS on an open bucket, which it then owns. name is what String
// and errors call it, so it must hold no credentials. Use [cdk.PrefixedBucket]
// for a part of a bucket.
//
// A bucket from s3blob, gcsblob or azureblob is driven through its own client, and
// refused if it is of a kind on which commits are not safe. Do not pass one from
// fileblob, which neither syncs nor excludes other processes: use [fs.Local].
func New(ctx context.Context, bucket *cdk.Bucket, name string, opts Options) (*FS, error) {
	return newFS(ctx, bucket, nil, name, opts)
}

func newFS(ctx context.Context, bucket *cdk.Bucket, deleteBatch batchDelete, name string, opts Options) (_ *FS, err error) {
	f := &FS{bucket: bucket, name: name}
	if target, ok := findS3Target(ctx, bucket); ok {
		f.store, err = newS3Store(ctx, target, opts.timeout())
	} else {
		f.store, err = newOtherStore(ctx, bucket, deleteBatch)
	}
	if err != nil {
		return nil, errors.Join(f.fail(ctx, "open", ".", err), bucket.Close())
	}
	return f, nil
}

// Close closes the bucket.
func (f *FS) Close() error { return f.bucket.Close() }

// String returns the root's URL, without credentials or query.
func (f *FS) String() string { return f.name }

// Create implements [fs.FS]. A failed or cancelled upload is aborted.
func (f *FS) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	if err := checkFile(ctx, name); err != nil {
		return f.fail(ctx, "create", name, err)
	}
	var writeErr error
	err := f.store.put(ctx, name, sizeHint, func(w io.Writer) error {
		out := &writer{w: w, fail: func(err error) error { return f.fail(ctx, "write", name, err) }}
		// A write function that ignores a failed Write must not publish the rest.
		writeErr = cmp.Or(write(out), out.err)
		return cmp.Or(writeErr, ctx.Err())
	})
	return cmp.Or(writeErr, f.fail(ctx, "create", name, err))
}

// WriteFile implements [fs.WriteFile]. S3 gets up to 512 MiB in one request, since
// some servers, such as Ceph, ignore the condition on a multipart upload.
func (f *FS) WriteFile(ctx context.Context, name string, data []byte) error {
	s3, ok := f.store.(*s3Store)
	if !ok || len(data) > maxWholeSize {
		sizeHint := max(int64(len(data)), 1) // 0 would mean unknown
		return f.Create(ctx, name, sizeHint, func(w io.Writer) error {
			_, err := w.Write(data)
			return err
		})
	}
	if err := checkFile(ctx, name); err != nil {
		return f.fail(ctx, "create", name, err)
	}
	return f.fail(ctx, "create", name, s3.putWhole(ctx, name, data))
}

// AbortUploads implements [fs.AbortUploads] for S3. Other stores discard unfinished
// uploads by themselves. It does nothing if the server or the bucket's policy does
// not let it see them.
func (f *FS) AbortUploads(ctx context.Context, isAbandoned func(name string) bool) error {
	s3, ok := f.store.(*s3Store)
	if !ok {
		return nil
	}
	return f.fail(ctx, "abort uploads in", ".", s3.abortUploads(ctx, isAbandoned))
}

// ReadRate implements [fs.ReadRate].
func (f *FS) ReadRate() int { return f.store.readRate() }

// A writer fails for good once it has failed.
type writer struct {
	w    io.Writer
	fail func(error) error
	err  error
}

func (w *writer) Write(p []byte) (int, error) {
	if w.err != nil {
		return 0, w.err
	}
	n, err := w.w.Write(p)
	w.err = w.fail(err)
	return n, w.err
}

// Open implements [fs.FS].
func (f *FS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	if err := checkFile(ctx, name); err != nil {
		return nil, f.fail(ctx, "open", name, err)
	}
	if offset < 0 {
		return nil, f.fail(ctx, "open", name, fmt.Errorf("offset %d: %w", offset, fs.ErrInvalid))
	}
	if length > math.MaxInt64-offset {
		length = -1
	}
	body, size, err := f.store.get(ctx, name, offset, length)
	if err != nil {
		return nil, f.fail(ctx, "open", name, err)
	}
	return &reader{ReadCloser: body, left: size, fail: func(err error) error {
		return f.fail(ctx, "read", name, f.store.readError(err))
	}}, nil
}

// A reader ends with io.EOF only after every byte that the store promised.
type reader struct {
	io.ReadCloser
	left int64
	fail func(error) error
}

func (r *reader) Read(p []byte) (int, error) {
	if r.left == 0 {
		return 0, io.EOF
	}
	n, err := r.ReadCloser.Read(p[:min(int64(len(p)), r.left)])
	r.left -= int64(n)
	if err == nil || r.left == 0 {
		return n, nil
	}
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return n, r.fail(err)
}

// Stat implements [fs.FS].
func (f *FS) Stat(ctx context.Context, name string) (fs.Entry, error) {
	entry, err := f.stat(ctx, name)
	return entry, f.fail(ctx, "stat", name, err)
}

func (f *FS) stat(ctx context.Context, name string) (fs.Entry, error) {
	if err := check(ctx, name); err != nil {
		return fs.Entry{}, err
	}
	if name != "." {
		size, err := f.store.size(ctx, name)
		if err == nil {
			return fs.Entry{Name: path.Base(name), Size: size}, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return fs.Entry{}, err
		}
	}
	// Besides finding a folder, this tells a missing key from a missing bucket.
	for page, err := range f.pages(ctx, listing{prefix: folderPrefix(name), limit: 1}) {
		if err != nil {
			return fs.Entry{}, err
		} else if len(page) > 0 {
			return fs.Entry{Name: path.Base(name), IsDir: true}, nil
		}
	}
	return fs.Entry{}, fs.ErrNotExist
}

// List implements [fs.FS].
func (f *FS) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	entries, err := f.list(ctx, dir)
	return entries, f.fail(ctx, "list", dir, err)
}

func (f *FS) list(ctx context.Context, dir string) ([]fs.Entry, error) {
	if err := check(ctx, dir); err != nil {
		return nil, err
	}
	prefix := folderPrefix(dir)
	var entries []fs.Entry
	for page, err := range f.pages(ctx, listing{prefix: prefix, delimiter: "/", limit: pageSize}) {
		if err != nil {
			return nil, err
		}
		for _, o := range page {
			// Consoles and Hadoop leave an empty object named like the folder itself.
			if name, isDir := strings.CutSuffix(strings.TrimPrefix(o.key, prefix), "/"); name != "" {
				entries = append(entries, fs.Entry{Name: name, Size: o.size, IsDir: isDir})
			}
		}
	}
	if len(entries) == 0 && dir != "." {
		if _, err := f.store.size(ctx, dir); err == nil {
			return nil, errors.New("not a directory")
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	// Stores sort by key, in which a folder's slash counts, and may repeat a
	// folder on the next page.
	slices.SortStableFunc(entries, func(a, b fs.Entry) int { return strings.Compare(a.Name, b.Name) })
	return slices.Compact(entries), nil
}

// Remove implements [fs.FS].
func (f *FS) Remove(ctx context.Context, name string) error {
	return f.fail(ctx, "remove", name, f.remove(ctx, name))
}

func (f *FS) remove(ctx context.Context, name string) error {
	if err := check(ctx, name); err != nil {
		return err
	}
	for page, err := range f.pages(ctx, listing{prefix: folderPrefix(name), limit: pageSize}) {
		if err != nil {
			return err
		} else if len(page) == 0 {
			continue
		}
		keys := make([]string, len(page))
		for i, o := range page {
			keys[i] = o.key
		}
		if err := f.store.remove(ctx, keys); err != nil {
			return err
		}
	}
	if name == "." {
		return nil
	}
	return f.store.remove(ctx, []string{name})
}

// pages yields every page of a listing, or ends with an error.
func (f *FS) pages(ctx context.Context, query listing) iter.Seq2[[]object, error] {
	return func(yield func([]object, error) bool) {
		for {
			page, next, err := f.store.list(ctx, query)
			if !yield(page, err) || err != nil || next == "" {
				return
			}
			query.token = next
		}
	}
}

func folderPrefix(dir string) string {
	if dir == "." {
		return ""
	}
	return dir + "/"
}

// check refuses a call before it reaches the store.
func check(ctx context.Context, name string) error {
	return cmp.Or(checkName(name), ctx.Err())
}

func checkFile(ctx context.Context, name string) error {
	if name == "." {
		return fmt.Errorf("the root is not a file: %w", fs.ErrInvalid)
	}
	return check(ctx, name)
}

func checkName(name string) error {
	if !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return r < ' ' }) {
		return fmt.Errorf("%q is not UTF-8 without control characters: %w", name, fs.ErrInvalid)
	}
	return fs.CheckName(name)
}

// fail adds the operation and the URL to err, which may be nil. Once ctx has
// ended that is the cause, whatever the driver made of it.
func (f *FS) fail(ctx context.Context, op, name string, err error) error {
	if err == nil {
		return nil
	}
	url := f.name
	if name != "." {
		url = strings.TrimSuffix(url, "/") + "/" + name
	}
	return &iofs.PathError{Op: op, Path: url, Err: cmp.Or(ctx.Err(), err)}
}

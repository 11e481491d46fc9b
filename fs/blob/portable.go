package blob

import (
	"context"
	"errors"
	"io"
	iofs "io/fs"
	"net"
	"net/http"

	cdk "gocloud.dev/blob"
	"gocloud.dev/gcerrors"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/fs"
)

// A portableStore uses only what every gocloud driver offers.
type portableStore struct{ bucket *cdk.Bucket }

// contentType is set on every object, which spares drivers sniffing one.
const contentType = "application/octet-stream"

const (
	portablePartsAtOnce   = 2 // each costs a buffer, in every concurrent Create
	portableDeletesAtOnce = 16
)

func (s portableStore) put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w, err := s.bucket.NewWriter(ctx, key, &cdk.WriterOptions{
		IfNotExist:     true,
		ContentType:    contentType,
		BufferSize:     int(partSize(sizeHint, 0)),
		MaxConcurrency: portablePartsAtOnce,
	})
	if err != nil {
		return portableWriteError(err)
	}
	if err := write(portableWriter{w}); err != nil {
		// Close publishes whatever was written, unless its context has ended.
		cancel()
		_ = w.Close()
		return err
	}
	return portableWriteError(w.Close())
}

type portableWriter struct{ w io.Writer }

func (w portableWriter) Write(p []byte) (int, error) {
	n, err := w.w.Write(p)
	return n, portableWriteError(err)
}

func (s portableStore) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, int64, error) {
	r, err := s.bucket.NewRangeReader(ctx, key, offset, length, nil)
	if err == nil {
		size := max(r.Size()-offset, 0)
		if length >= 0 {
			size = min(size, length)
		}
		return r, size, nil
	}
	if gcerrors.Code(err) == gcerrors.NotFound {
		// Drivers use that code for a missing bucket too.
		if _, _, err := s.list(ctx, listing{prefix: key, limit: 1}); err != nil {
			return nil, 0, err
		}
		return nil, 0, fs.ErrNotExist
	}
	// Drivers refuse a range that starts at or past the end, each in its own way.
	if size, sizeErr := s.size(ctx, key); sizeErr == nil && offset >= size {
		return http.NoBody, 0, nil
	}
	return nil, 0, portableError(err)
}

func (s portableStore) size(ctx context.Context, key string) (int64, error) {
	attributes, err := s.bucket.Attributes(ctx, key)
	if gcerrors.Code(err) == gcerrors.NotFound {
		return 0, fs.ErrNotExist
	} else if err != nil {
		return 0, portableError(err)
	}
	return attributes.Size, nil
}

func (s portableStore) list(ctx context.Context, query listing) ([]object, string, error) {
	token := cdk.FirstPageToken
	if query.token != "" {
		token = []byte(query.token)
	}
	found, next, err := s.bucket.ListPage(ctx, token, query.limit, &cdk.ListOptions{Prefix: query.prefix, Delimiter: query.delimiter})
	if err != nil {
		return nil, "", portableError(err)
	}
	page := make([]object, len(found))
	for i, o := range found {
		page[i] = object{o.Key, o.Size}
	}
	return page, string(next), nil
}

func (s portableStore) remove(ctx context.Context, keys []string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(portableDeletesAtOnce)
	for _, key := range keys {
		group.Go(func() error {
			if err := s.bucket.Delete(ctx, key); gcerrors.Code(err) != gcerrors.NotFound {
				return portableError(err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (portableStore) readError(err error) error { return portableError(err) }

func portableWriteError(err error) error {
	if code := gcerrors.Code(err); code == gcerrors.FailedPrecondition || code == gcerrors.AlreadyExists {
		return fs.ErrExist
	}
	return portableError(err)
}

func portableError(err error) error {
	if err == nil {
		return nil
	}
	code := gcerrors.Code(err)
	switch {
	case code == gcerrors.PermissionDenied:
		return storeError{err.Error(), iofs.ErrPermission}
	case code == gcerrors.Internal, code == gcerrors.ResourceExhausted, code == gcerrors.DeadlineExceeded,
		errors.As(err, new(*net.OpError)), errors.Is(err, io.ErrUnexpectedEOF), fs.IsTransient(err):
		return fs.Transient(storeError{text: err.Error()})
	}
	return storeError{text: err.Error()}
}

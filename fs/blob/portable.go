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

	"github.com/ckpt/ckpt/fs"
)

// A portableStore uses only what every gocloud driver offers.
type portableStore struct{ bucket *cdk.Bucket }

// portablePartsAtOnce is low since each costs a buffer, in every concurrent Create.
const portablePartsAtOnce = 2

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
	if err := write(classifyingWriter{w, portableWriteError}); err != nil {
		// Close publishes whatever was written, unless its context has ended.
		cancel()
		_ = w.Close()
		return err
	}
	return portableWriteError(w.Close())
}

func (s portableStore) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, int64, error) {
	var r *cdk.Reader
	err := confirmAbsence(ctx, s, key, func() (err error) {
		r, err = s.bucket.NewRangeReader(ctx, key, offset, length, nil)
		return portableKeyError(err)
	})
	if err == nil {
		return r, rangeSize(r.Size(), offset, length), nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, 0, err
	}
	// Drivers refuse a range that starts at or past the end, each in its own way.
	if size, sizeErr := s.size(ctx, key); sizeErr == nil && offset >= size {
		return http.NoBody, 0, nil
	}
	return nil, 0, err
}

func (s portableStore) size(ctx context.Context, key string) (size int64, err error) {
	err = confirmAbsence(ctx, s, key, func() error {
		attributes, err := s.bucket.Attributes(ctx, key)
		if err == nil {
			size = attributes.Size
		}
		return portableKeyError(err)
	})
	return size, err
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
	return removeEach(ctx, keys, func(ctx context.Context, key string) error {
		return confirmAbsence(ctx, s, key, func() error { return portableKeyError(s.bucket.Delete(ctx, key)) })
	})
}

func (portableStore) readError(err error) error { return portableError(err) }

func (portableStore) readRate() int { return 0 }

func portableKeyError(err error) error {
	if gcerrors.Code(err) == gcerrors.NotFound {
		return fs.ErrNotExist
	}
	return portableError(err)
}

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
		return storeError{text: err.Error(), kind: iofs.ErrPermission}
	case code == gcerrors.Internal, code == gcerrors.ResourceExhausted, code == gcerrors.DeadlineExceeded,
		errors.As(err, new(*net.OpError)), errors.Is(err, io.ErrUnexpectedEOF), fs.IsTransient(err):
		return fs.Transient(storeError{text: err.Error()})
	}
	return storeError{text: err.Error()}
}

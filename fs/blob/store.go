package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

// A store is a flat space of keys. The errors it returns are storeErrors, except
// for those of put's write function.
type store interface {
	// put publishes what write produces, unless write fails or the key is taken.
	put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error
	// get opens a range, cut to the object's size, and says how long it is.
	get(ctx context.Context, key string, offset, length int64) (body io.ReadCloser, size int64, err error)
	// size fails with fs.ErrNotExist for a missing key, and may for a missing bucket.
	size(ctx context.Context, key string) (int64, error)
	// list returns one page of the keys that start with a prefix, and the token of
	// the next page if there is one. A missing bucket is an error.
	list(ctx context.Context, query listing) (page []object, next string, err error)
	// remove deletes up to a page of keys, which need not exist.
	remove(ctx context.Context, keys []string) error
	// readError classifies the failure of a body that get returned.
	readError(err error) error
	// readRate is how many reads of one key the service serves a second, or 0 if unknown.
	readRate() int
}

type listing struct {
	prefix    string
	delimiter string // "/" folds everything below a folder into one object
	limit     int
	token     string
}

type object struct {
	key  string // ends in "/" for a folder
	size int64
}

// pageSize is the most keys that S3 lists, or deletes, in one request.
const pageSize = 1000

const (
	// contentType is set on every object, which spares drivers sniffing one.
	contentType = "application/octet-stream"
	// tokenKey names the metadata by which an upload recognizes its own object.
	tokenKey = "ckpt-upload"
)

var (
	errNotToBeSent = errors.New("not to be sent")
	errNoLength    = storeError{text: "the reply has no Content-Length, so a broken stream would pass for a short file"}
)

// checkRange returns the body of a reply to a ranged read, and how much of it to take.
func checkRange(body io.ReadCloser, contentLength *int64, contentRange string, offset, length int64) (io.ReadCloser, int64, error) {
	switch {
	case contentLength == nil:
		_ = body.Close()
		return nil, 0, errNoLength
	case offset > 0 && *contentLength > 0 && !strings.HasPrefix(contentRange, fmt.Sprintf("bytes %d-", offset)):
		_ = body.Close()
		return nil, 0, storeError{text: "the server ignored the range that was asked for"}
	}
	return body, rangeSize(*contentLength, 0, length), nil
}

// A classifyingWriter turns the errors of a driver's writer into a store's.
type classifyingWriter struct {
	w        io.Writer
	classify func(error) error
}

func (w classifyingWriter) Write(p []byte) (int, error) {
	n, err := w.w.Write(p)
	return n, w.classify(err)
}

// rangeSize returns how much of a range an object holds.
func rangeSize(objectSize, offset, length int64) int64 {
	size := max(objectSize-offset, 0)
	if length >= 0 {
		return min(size, length)
	}
	return size
}

// confirmAbsence runs call, and believes its ErrNotExist only if a listing lacks the
// key too. Drivers also say "not found" of a missing bucket, and of a refusal.
func confirmAbsence(ctx context.Context, s store, key string, call func() error) error {
	for range 2 { // the key may have appeared between the two requests
		if err := call(); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		page, _, err := s.list(ctx, listing{prefix: key, limit: 1})
		if err != nil {
			return err
		}
		if len(page) == 0 || page[0].key != key {
			return fs.ErrNotExist
		}
	}
	return storeError{text: "the store lists the object but refuses access to it", kind: iofs.ErrPermission}
}

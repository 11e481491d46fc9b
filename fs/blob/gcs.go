//go:build !ckpt_slim

package blob

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"github.com/google/uuid"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/storehint"
)

const (
	// gcsChunkSize is how much of a large object is sent, and buffered, at a time.
	gcsChunkSize = 16 << 20
	// gcsMaxStreamSize bounds what has to be sent again when an upload in one request breaks.
	gcsMaxStreamSize = 256 << 20
)

// A gcsStore calls Google Cloud Storage directly. Going through gcsblob would report a
// refusal as a missing key, and a busy server as a final error.
type gcsStore struct {
	bucket *storage.BucketHandle
	prefix string
	// hasBroken is set once an upload has failed in a way that may pass.
	hasBroken atomic.Bool
	// deleteBatch is nil unless Open made the client.
	deleteBatch batchDelete
	// softDelete is how long the bucket is known to keep deleted objects.
	softDelete time.Duration
	hasWarned  atomic.Bool
}

func (s *gcsStore) object(key string) *storage.ObjectHandle { return s.bucket.Object(s.prefix + key) }

func (s *gcsStore) put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error {
	sending, cancel := context.WithCancel(ctx)
	defer cancel() // which abandons the upload, where Close would publish it
	token := uuid.NewString()
	w := s.newWriter(sending, s.object(key).If(storage.Conditions{DoesNotExist: true}), sizeHint)
	w.ContentType, w.Metadata = contentType, map[string]string{tokenKey: token}
	classify := func(err error) error {
		err = s.writeError(ctx, err)
		if fs.IsTransient(err) {
			s.hasBroken.Store(true)
		}
		return err
	}
	if err := write(classifyingWriter{w, classify}); err != nil {
		return err
	}
	return settle(ctx, classify(w.Close()), func(ctx context.Context) bool {
		attributes, err := s.object(key).Attrs(ctx)
		return err == nil && attributes.Metadata[tokenKey] == token
	})
}

// newWriter streams an object in one request, which is fastest. A very large one goes in
// chunks, each of which is repeated for a few seconds, as the parts of an upload to S3 are.
// So does any that exceeds a chunk once an upload has broken, since a long one might never end.
func (s *gcsStore) newWriter(ctx context.Context, object *storage.ObjectHandle, sizeHint int64) *storage.Writer {
	if sizeHint > 0 && (sizeHint <= gcsChunkSize || sizeHint <= gcsMaxStreamSize && !s.hasBroken.Load()) {
		w := object.NewWriter(ctx)
		w.ChunkSize = 0
		return w
	}
	var failures atomic.Int64 // since the last chunk got through
	isWorthRepeating := func(err error) bool {
		return fs.IsTransient(gcsError(err)) && !isTimeout(err) && failures.Add(1) < stepAttempts
	}
	w := object.Retryer(storage.WithPolicy(storage.RetryAlways), storage.WithErrorFunc(isWorthRepeating),
		storage.WithBackoff(gax.Backoff{Initial: 200 * time.Millisecond})).NewWriter(ctx)
	w.ChunkSize, w.ProgressFunc = gcsChunkSize, func(int64) { failures.Store(0) }
	return w
}

func (s *gcsStore) writeError(ctx context.Context, err error) error {
	switch reply := gcsStatus(err); {
	case reply == http.StatusPreconditionFailed, status.Code(err) == codes.FailedPrecondition:
		return fs.ErrExist
	case reply == http.StatusNotFound, reply == http.StatusGone, errors.Is(err, io.ErrClosedPipe):
		// Either the bucket is missing, or the upload broke off and must start over.
		_, _, listErr := s.list(ctx, listing{limit: 1})
		return cmp.Or(listErr, fs.Transient(gcsError(err)))
	}
	return gcsError(err)
}

func (s *gcsStore) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, int64, error) {
	// The SDK would resume a broken stream by itself, without pause or end.
	ctx, cancel := context.WithCancel(ctx)
	var opened atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GetConn: func(string) {
		if opened.Load() {
			cancel()
		}
	}})
	var r *storage.Reader
	open := func() (err error) {
		r, err = s.object(key).NewRangeReader(ctx, offset, length)
		if gcsStatus(err) == http.StatusRequestedRangeNotSatisfiable || status.Code(err) == codes.OutOfRange {
			return nil
		}
		return gcsKeyError(err)
	}
	var err error
	if storehint.IsPoll(ctx) {
		err = open() // a listing costs over ten times as much as a read
	} else {
		err = confirmAbsence(ctx, s, key, open)
	}
	if r == nil {
		cancel()
		return http.NoBody, 0, err
	}
	opened.Store(true)
	body := gcsBody{r, cancel}
	if r.Attrs.Size < 0 || r.Attrs.Decompressed {
		_ = body.Close()
		return nil, 0, errNoLength
	}
	return body, rangeSize(r.Attrs.Size, offset, length), nil
}

type gcsBody struct {
	*storage.Reader
	cancel context.CancelFunc
}

func (b gcsBody) Close() error {
	defer b.cancel()
	return b.Reader.Close()
}

func (*gcsStore) readError(error) error { return brokenStream(errors.New("the connection broke")) }

func (s *gcsStore) size(ctx context.Context, key string) (int64, error) {
	attributes, err := s.object(key).Attrs(ctx)
	if err != nil {
		return 0, gcsKeyError(err)
	}
	return attributes.Size, nil
}

func (s *gcsStore) list(ctx context.Context, query listing) (page []object, next string, err error) {
	q := &storage.Query{Prefix: s.prefix + query.prefix, Delimiter: query.delimiter}
	if err := q.SetAttrSelection([]string{"Name", "Size"}); err != nil {
		return nil, "", gcsError(err)
	}
	var found []*storage.ObjectAttrs
	next, err = iterator.NewPager(s.bucket.Objects(ctx, q), query.limit, query.token).NextPage(&found)
	if err != nil {
		return nil, "", gcsError(err)
	}
	for _, o := range found { // which has either a name or a prefix
		page = append(page, object{strings.TrimPrefix(o.Name+o.Prefix, s.prefix), o.Size})
	}
	return page, next, nil
}

// readRate is where a bucket starts, listings included. Google raises it only gradually.
func (*gcsStore) readRate() int { return 5000 }

func gcsKeyError(err error) error {
	if errors.Is(err, storage.ErrObjectNotExist) {
		return fs.ErrNotExist
	}
	return gcsError(err)
}

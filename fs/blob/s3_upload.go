package blob

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// sharedParts is how many parts the uploads of an FS may hold between them. Each
	// has one more of its own, so that it never waits for another's write function.
	// A saver's eight Creates thus hold at most 18 parts, or 144 MiB.
	sharedParts = 10

	// cleanupTime bounds the abort of a multipart upload. A cancelled Create waits for
	// only a second of that, and leaves the rest to the background.
	cleanupTime = 5 * time.Second
	// settleTime is how long a server that was silent gets to say what it did.
	settleTime = 2 * time.Second

	// tokenKey names the metadata by which an upload recognizes its own object.
	tokenKey = "ckpt-upload"
)

// An upload is one Create: a single request if the object fits in a part, else a
// multipart upload whose parts are sent while the next ones are being written.
type upload struct {
	store    *s3Store
	key      *string
	token    string
	sizeHint int64

	ctx    context.Context // ends, with the error as its cause, when a part fails
	cancel context.CancelCauseFunc
	linger context.Context // ends a second after the caller's context

	own       slots
	filling   *part // nil between send and nextPart
	written   int64
	id        *string // of the multipart upload, until it is complete
	completed []*types.CompletedPart
	senders   sync.WaitGroup
	partsSent atomic.Int64
}

func (s *s3Store) put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error {
	u := &upload{store: s, key: s.key(key), token: uuid.NewString(), sizeHint: sizeHint, own: make(slots, 1)}
	ctx, stop := wait.WithLinger(ctx)
	defer stop()
	u.linger = wait.Linger(ctx)
	u.ctx, u.cancel = context.WithCancelCause(ctx)
	defer u.cleanUp()
	if err := u.nextPart(); err != nil {
		return err
	}
	if err := write(u); err != nil {
		return err
	}
	if u.id == nil {
		return u.settle(u.putWhole())
	}
	if err := u.send(); err != nil {
		return err
	}
	u.senders.Wait()
	if err := context.Cause(u.ctx); err != nil {
		return err
	}
	return u.settle(u.complete())
}

func (u *upload) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		if err := context.Cause(u.ctx); err != nil {
			return written, err
		}
		if u.filling.size == u.filling.limit {
			if err := u.send(); err != nil {
				return written, err
			}
			if err := u.nextPart(); err != nil {
				return written, err
			}
		}
		var n int
		n, err = u.filling.fill(p[written:])
		written += n
		u.written += int64(n)
	}
	return written, err
}

func (u *upload) nextPart() (err error) {
	u.filling, err = newPart(u.ctx, partSize(u.sizeHint, u.written), u.own, u.store.shared)
	return err
}

// send starts sending the part that was being filled.
func (u *upload) send() error {
	if len(u.completed) == maxParts {
		return storeError{text: fmt.Sprintf("the object outgrew %d parts after %d bytes; its size hint was %d", maxParts, u.written, u.sizeHint)}
	}
	if u.id == nil {
		if err := u.begin(); err != nil {
			return s3Error(err)
		}
	}
	p := u.filling
	u.filling = nil
	done := &types.CompletedPart{PartNumber: aws.Int32(int32(len(u.completed) + 1))}
	u.completed = append(u.completed, done)
	u.senders.Go(func() {
		defer p.free()
		out, err := u.store.client.UploadPart(u.ctx, &s3.UploadPartInput{
			Bucket: u.store.bucket, Key: u.key, UploadId: u.id, PartNumber: done.PartNumber,
			Body: p.reader(), ChecksumAlgorithm: u.checksum(),
		}, retryStep(&u.partsSent))
		if err != nil {
			u.cancel(s3Error(err))
			return
		}
		done.ETag, done.ChecksumCRC32 = out.ETag, out.ChecksumCRC32
		u.partsSent.Add(1)
	})
	return nil
}

// checksum is what the SDK adds to every part, which a multipart upload must
// announce.
func (u *upload) checksum() types.ChecksumAlgorithm {
	if u.store.client.Options().RequestChecksumCalculation == aws.RequestChecksumCalculationWhenRequired {
		return ""
	}
	return types.ChecksumAlgorithmCrc32
}

func (u *upload) putWhole() error {
	_, err := u.store.client.PutObject(u.ctx, &s3.PutObjectInput{
		Bucket: u.store.bucket, Key: u.key, Body: u.filling.reader(), IfNoneMatch: aws.String("*"),
		ContentType: aws.String(contentType), Metadata: map[string]string{tokenKey: u.token},
		ServerSideEncryption: u.store.encryption, SSEKMSKeyId: u.store.kmsKey,
	})
	return err
}

func (u *upload) begin() error {
	// Only the reply says what to abort, so a cancelled caller still waits for it.
	out, err := u.store.client.CreateMultipartUpload(u.linger, &s3.CreateMultipartUploadInput{
		Bucket: u.store.bucket, Key: u.key, ChecksumAlgorithm: u.checksum(),
		ContentType: aws.String(contentType), Metadata: map[string]string{tokenKey: u.token},
		ServerSideEncryption: u.store.encryption, SSEKMSKeyId: u.store.kmsKey,
	})
	if err != nil {
		return err
	}
	u.id = out.UploadId
	if u.id == nil {
		return storeError{text: "the reply has no upload ID; check the endpoint"}
	}
	return nil
}

func (u *upload) complete() error {
	parts := make([]types.CompletedPart, len(u.completed))
	for i, p := range u.completed {
		parts[i] = *p
	}
	_, err := u.store.client.CompleteMultipartUpload(u.ctx, &s3.CompleteMultipartUploadInput{
		Bucket: u.store.bucket, Key: u.key, UploadId: u.id, IfNoneMatch: aws.String("*"),
		MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
	}, retryStep(&u.partsSent))
	if err == nil {
		u.id = nil
	}
	return err
}

// settle finds out what a failed attempt to publish did. If a reply is lost, or a
// gateway repeats the request, the winner is told that it failed or even lost.
func (u *upload) settle(err error) error {
	taken := httpStatus(err) == http.StatusPreconditionFailed
	if !taken && !mayPass(err) {
		return s3Error(err)
	}
	ctx := u.ctx
	if isSilence(err) { // do not wait it out a second time
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, settleTime)
		defer cancel()
	}
	out, headErr := u.store.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: u.store.bucket, Key: u.key})
	switch {
	case headErr == nil && out.Metadata[tokenKey] == u.token:
		return nil
	case taken:
		return fs.ErrExist
	}
	return s3Error(err)
}

// cleanUp frees the buffers, and aborts a multipart upload that did not complete,
// whose parts would otherwise be stored and billed unseen.
func (u *upload) cleanUp() {
	u.cancel(nil)
	u.senders.Wait()
	if u.filling != nil {
		u.filling.free()
	}
	if u.id == nil {
		return
	}
	aborted := make(chan struct{})
	go func() {
		defer close(aborted)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(u.ctx), cleanupTime)
		defer cancel()
		// If this fails too, only a lifecycle rule can help, as after a crash.
		_, _ = u.store.client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{
			Bucket: u.store.bucket, Key: u.key, UploadId: u.id,
		}, retryStep(&u.partsSent))
	}()
	_ = wait.For(u.linger, aborted)
}

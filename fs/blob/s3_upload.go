package blob

import (
	"bytes"
	"context"
	"encoding/base64"
	"hash/crc32"
	"io"
	"net/http"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

// maxWholeSize is the most that WriteFile sends in one request. It exceeds every record
// of the commit protocol.
const maxWholeSize = 512 << 20

// An s3Object is a destination in S3.
type s3Object struct {
	*s3Store
	key   *string
	token string
	id    *string // of the multipart upload

	mu    sync.Mutex
	parts map[int]types.CompletedPart
}

func (s *s3Store) newObject(key string) *s3Object {
	return &s3Object{s3Store: s, key: s.key(key), token: uuid.NewString(), parts: map[int]types.CompletedPart{}}
}

func (s *s3Store) put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error {
	return s.putInParts(ctx, s.newObject(key), sizeHint, write)
}

func (s *s3Store) putWhole(ctx context.Context, key string, data []byte) error {
	o := s.newObject(key)
	return settle(ctx, o.putWhole(ctx, io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))), o.isOurs)
}

func (o *s3Object) putWhole(ctx context.Context, body *io.SectionReader) error {
	crc, err := o.checksum(body)
	if err != nil {
		return err
	}
	_, err = o.client.PutObject(ctx, &s3.PutObjectInput{
		Bucket: o.bucket, Key: o.key, Body: body, ChecksumCRC32: crc, IfNoneMatch: aws.String("*"),
		ContentType: aws.String(contentType), Metadata: map[string]string{tokenKey: o.token},
		ServerSideEncryption: o.encryption, SSEKMSKeyId: o.kmsKey,
	})
	return s3PublishError(err)
}

// checksum returns the CRC to send in a header, if any. Left to itself over TLS, the
// SDK sends the CRC after the body, as one chunk, and MinIO refuses one over 16 MiB.
func (o *s3Object) checksum(body *io.SectionReader) (*string, error) {
	if !o.sendsCRC() {
		return nil, nil
	}
	crc := crc32.NewIEEE()
	if err := peek(crc, body); err != nil {
		return nil, storeError{text: "read a buffered part: " + err.Error()}
	}
	return aws.String(base64.StdEncoding.EncodeToString(crc.Sum(nil))), nil
}

func (o *s3Object) begin(ctx context.Context) (equalParts bool, err error) {
	in := &s3.CreateMultipartUploadInput{
		Bucket: o.bucket, Key: o.key,
		ContentType: aws.String(contentType), Metadata: map[string]string{tokenKey: o.token},
		ServerSideEncryption: o.encryption, SSEKMSKeyId: o.kmsKey,
	}
	if o.sendsCRC() {
		in.ChecksumAlgorithm = types.ChecksumAlgorithmCrc32
	}
	out, err := o.client.CreateMultipartUpload(ctx, in)
	if err != nil {
		return false, s3Error(err)
	}
	o.id = out.UploadId
	if o.id == nil {
		return false, storeError{text: "the reply has no upload ID; check the endpoint"}
	}
	return serverName(out.ResultMetadata) == "cloudflare", nil // R2
}

// serverName returns the Server header of a reply.
func serverName(metadata middleware.Metadata) string {
	if reply, ok := awsmiddleware.GetRawResponse(metadata).(*smithyhttp.Response); ok {
		return reply.Header.Get("Server")
	}
	return ""
}

func (o *s3Object) putPart(ctx context.Context, number int, body *io.SectionReader) error {
	crc, err := o.checksum(body)
	if err != nil {
		return err
	}
	in := &s3.UploadPartInput{Bucket: o.bucket, Key: o.key, UploadId: o.id, PartNumber: aws.Int32(int32(number)), Body: body, ChecksumCRC32: crc}
	out, err := o.client.UploadPart(ctx, in)
	if err != nil {
		return s3Error(err)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.parts[number] = types.CompletedPart{PartNumber: in.PartNumber, ETag: out.ETag, ChecksumCRC32: out.ChecksumCRC32}
	return nil
}

func (o *s3Object) complete(ctx context.Context, parts int) error {
	list := new(types.CompletedMultipartUpload)
	for i := range parts {
		list.Parts = append(list.Parts, o.parts[i+1])
	}
	_, err := o.client.CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
		Bucket: o.bucket, Key: o.key, UploadId: o.id, IfNoneMatch: aws.String("*"), MultipartUpload: list,
	})
	return s3PublishError(err)
}

func (o *s3Object) abort(ctx context.Context) error { return o.abortUpload(ctx, o.key, o.id) }

func (o *s3Object) isOurs(ctx context.Context) bool {
	out, err := o.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: o.bucket, Key: o.key})
	return err == nil && out.Metadata[tokenKey] == o.token
}

func s3PublishError(err error) error {
	if httpStatus(err) == http.StatusPreconditionFailed {
		return fs.ErrExist
	}
	return s3Error(err)
}

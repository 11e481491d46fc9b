package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/ckpt/ckpt/fs"
)

// An s3Store calls S3 directly. Going through s3blob would allocate six part
// buffers for every writer, leak cancelled uploads, delete keys one by one and
// report a missing bucket as a missing key.
type s3Store struct {
	s3Target
	*uploader
	// hidesUploads is set once the server has refused to list or abort uploads.
	hidesUploads atomic.Bool
}

func (s *s3Store) key(name string) *string { return aws.String(s.prefix + name) }

func (s *s3Store) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, int64, error) {
	in := &s3.GetObjectInput{Bucket: s.bucket, Key: s.key(key)}
	if length >= 0 {
		// HTTP has no empty range, and the request must still find a missing key.
		in.Range = aws.String(fmt.Sprintf("bytes=%d-%d", offset, offset+max(length-1, 0)))
	} else if offset > 0 {
		in.Range = aws.String(fmt.Sprintf("bytes=%d-", offset))
	}
	out, err := s.client.GetObject(ctx, in)
	switch {
	case httpStatus(err) == http.StatusRequestedRangeNotSatisfiable:
		return http.NoBody, 0, nil
	case errorCode(err) == "NoSuchKey":
		return nil, 0, fs.ErrNotExist
	case err != nil:
		return nil, 0, s3Error(err)
	}
	return checkRange(out.Body, out.ContentLength, aws.ToString(out.ContentRange), offset, length)
}

func (*s3Store) readError(err error) error { return brokenStream(err) }

// readRate is AWS's for one prefix.
func (*s3Store) readRate() int { return 5500 }

func (s *s3Store) size(ctx context.Context, key string) (int64, error) {
	out, err := s.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: s.bucket, Key: s.key(key)})
	switch status := httpStatus(err); {
	case err == nil:
		return aws.ToInt64(out.ContentLength), nil
	case status == http.StatusNotFound:
		return 0, fs.ErrNotExist
	case status == http.StatusBadRequest, status == http.StatusForbidden:
		return 0, s.explainRefusal(ctx, key, err)
	}
	return 0, s3Error(err)
}

// explainRefusal asks again with GET, because the reply to a HEAD has no body to
// say whether the credentials have merely expired.
func (s *s3Store) explainRefusal(ctx context.Context, key string, refusal error) error {
	body, _, err := s.get(ctx, key, 0, 0)
	if err == nil {
		_ = body.Close()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return fs.Transient(s3Error(refusal)) // its cause has passed
}

func (s *s3Store) list(ctx context.Context, query listing) ([]object, string, error) {
	out, err := s.client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{
		Bucket:            s.bucket,
		Prefix:            s.key(query.prefix),
		Delimiter:         optional(query.delimiter),
		MaxKeys:           aws.Int32(int32(query.limit)),
		ContinuationToken: optional(query.token),
		EncodingType:      types.EncodingTypeUrl, // XML cannot carry every key
	})
	if err != nil {
		return nil, "", s3Error(err)
	}
	// The SDK decodes any 200 reply, such as a web page, as an empty listing.
	next := aws.ToString(out.NextContinuationToken)
	if out.IsTruncated == nil || *out.IsTruncated && next == "" {
		return nil, "", storeError{text: "the reply is not an S3 listing; check the endpoint and use_path_style"}
	}

	var page []object
	for _, o := range out.Contents {
		page = append(page, object{aws.ToString(o.Key), aws.ToInt64(o.Size)})
	}
	for _, folder := range out.CommonPrefixes {
		page = append(page, object{key: aws.ToString(folder.Prefix)})
	}
	for i := range page {
		key := page[i].key
		if out.EncodingType == types.EncodingTypeUrl {
			key, err = url.QueryUnescape(key)
		}
		if err != nil || !strings.HasPrefix(key, s.prefix+query.prefix) {
			return nil, "", storeError{text: fmt.Sprintf("the listing has a key that was not asked for: %q", page[i].key)}
		}
		page[i].key = key[len(s.prefix):]
	}
	return page, next, nil
}

func (s *s3Store) remove(ctx context.Context, keys []string) error {
	if len(keys) == 1 {
		_, err := s.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: s.bucket, Key: s.key(keys[0])})
		if errorCode(err) == "NoSuchKey" {
			return nil
		}
		return s3Error(err)
	}
	batch := &types.Delete{Quiet: aws.Bool(true)}
	for _, key := range keys {
		batch.Objects = append(batch.Objects, types.ObjectIdentifier{Key: s.key(key)})
	}
	out, err := s.client.DeleteObjects(ctx, &s3.DeleteObjectsInput{Bucket: s.bucket, Delete: batch}, s3.WithAPIOptions(s.sumWithMD5))
	if err != nil {
		return s3Error(err)
	}
	// The request succeeds even if keys could not be deleted.
	var errs []error
	for _, e := range out.Errors[:min(len(out.Errors), 3)] {
		errs = append(errs, s3Error(&smithy.GenericAPIError{
			Code:    aws.ToString(e.Code),
			Message: fmt.Sprintf("%q: %s", aws.ToString(e.Key), aws.ToString(e.Message)),
		}))
	}
	return errors.Join(errs...)
}

// sumWithMD5 suits a bulk delete to stores that predate the SDK's CRC headers. They
// demand Content-MD5, and some refuse the CRC, which the SDK would send here always.
func (s *s3Store) sumWithMD5(stack *middleware.Stack) error {
	if !s.sendsCRC() {
		if _, err := stack.Initialize.Remove("AWSChecksum:SetupInputContext"); err != nil {
			return err
		}
	}
	return smithyhttp.AddContentChecksumMiddleware(stack)
}

func (s *s3Store) sendsCRC() bool {
	return s.client.Options().RequestChecksumCalculation != aws.RequestChecksumCalculationWhenRequired
}

func optional(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

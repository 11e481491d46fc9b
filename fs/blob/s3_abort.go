package blob

import (
	"context"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/ckpt/ckpt/fs"
)

// abortUploads aborts the multipart uploads that isAbandoned picks. A refusal is no
// error, since saving and pruning need no right to list uploads.
func (s *s3Store) abortUploads(ctx context.Context, isAbandoned func(key string) bool) error {
	if s.hidesUploads.Load() {
		return nil
	}
	uploads, err := s.listUploads(ctx, s.prefix)
	for _, upload := range uploads {
		key, isInRoot := strings.CutPrefix(aws.ToString(upload.Key), s.prefix)
		if err == nil && isInRoot && isAbandoned(key) {
			err = s.abortUpload(ctx, upload.Key, upload.UploadId)
		}
	}
	if err == nil || fs.IsTransient(err) || ctx.Err() != nil {
		return err
	}
	s.hidesUploads.Store(true)
	return nil
}

// listUploads returns the multipart uploads below a prefix, and perhaps others.
func (s *s3Store) listUploads(ctx context.Context, prefix string) (uploads []types.MultipartUpload, err error) {
	pages := s3.NewListMultipartUploadsPaginator(s.client, &s3.ListMultipartUploadsInput{Bucket: s.bucket, Prefix: optional(prefix)})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, s3Error(err)
		}
		// MinIO takes a prefix for a whole key.
		if prefix != "" && len(page.Uploads) == 0 && strings.HasPrefix(serverName(page.ResultMetadata), "MinIO") {
			return s.listUploads(ctx, "")
		}
		uploads = append(uploads, page.Uploads...)
	}
	return uploads, nil
}

func (s *s3Store) abortUpload(ctx context.Context, key, id *string) error {
	_, err := s.client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: s.bucket, Key: key, UploadId: id})
	if errorCode(err) == "NoSuchUpload" {
		return nil
	}
	return s3Error(err)
}

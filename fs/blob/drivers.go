//go:build !ckpt_slim

package blob

import (
	"context"
	"net/url"
	"time"

	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/azureblob"
	"gocloud.dev/blob/gcsblob"
)

// openOther opens a bucket that is not S3's. The batchDelete is for a driver that has none of its own.
func openOther(ctx context.Context, u url.URL, timeout time.Duration) (bucket *cdk.Bucket, _ batchDelete, err error) {
	switch u.Scheme {
	case gcsblob.Scheme:
		return openGCS(ctx, u, timeout)
	case azureblob.Scheme:
		bucket, err = openAzure(ctx, u, timeout)
	default:
		bucket, err = cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
	}
	return bucket, nil, err
}

// newOtherStore returns the best way to drive a bucket that is not S3's.
func newOtherStore(ctx context.Context, bucket *cdk.Bucket, deleteBatch batchDelete) (store, error) {
	if s, ok := findGCS(ctx, bucket); ok {
		s.deleteBatch = deleteBatch
		return s, s.checkKind(ctx)
	}
	if s, ok := findAzure(ctx, bucket); ok {
		return s, s.checkKind(ctx)
	}
	return portableStore{bucket}, nil
}

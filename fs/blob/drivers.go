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

// openOther opens a bucket that is not S3's.
func openOther(ctx context.Context, u url.URL, timeout time.Duration) (*cdk.Bucket, error) {
	switch u.Scheme {
	case gcsblob.Scheme:
		return openGCS(ctx, u, timeout)
	case azureblob.Scheme:
		return openAzure(ctx, u, timeout)
	}
	return cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
}

// newOtherStore returns the best way to drive a bucket that is not S3's.
func newOtherStore(ctx context.Context, bucket *cdk.Bucket) (store, error) {
	if s, ok := findGCS(ctx, bucket); ok {
		return s, s.checkKind(ctx)
	}
	if s, ok := findAzure(ctx, bucket); ok {
		return s, s.checkKind(ctx)
	}
	return portableStore{bucket}, nil
}

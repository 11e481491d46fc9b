//go:build ckpt_slim

package blob

import (
	"context"
	"net/url"
	"time"

	cdk "gocloud.dev/blob"
)

func openOther(ctx context.Context, u url.URL, _ time.Duration) (*cdk.Bucket, batchDelete, error) {
	bucket, err := cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
	return bucket, nil, err
}

func newOtherStore(_ context.Context, bucket *cdk.Bucket, _ batchDelete) (store, error) {
	return portableStore{bucket}, nil
}

//go:build ckpt_slim

package blob

import (
	"context"
	"net/url"
	"time"

	cdk "gocloud.dev/blob"
)

func openOther(ctx context.Context, u url.URL, _ time.Duration) (*cdk.Bucket, error) {
	return cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
}

func newOtherStore(_ context.Context, bucket *cdk.Bucket) (store, error) {
	return portableStore{bucket}, nil
}

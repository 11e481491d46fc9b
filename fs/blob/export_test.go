package blob

import (
	"context"

	cdk "gocloud.dev/blob"
)

// NewPortable is New without the special path for S3.
func NewPortable(bucket *cdk.Bucket) *FS {
	return &FS{bucket: bucket, store: portableStore{bucket}, name: "portable://"}
}

// KeysInPages lists the keys below a prefix, a few at a time.
func KeysInPages(ctx context.Context, f *FS, prefix string, limit int) (keys []string, err error) {
	for page, err := range f.pages(ctx, listing{prefix: prefix, limit: limit}) {
		if err != nil {
			return nil, err
		}
		for _, o := range page {
			keys = append(keys, o.key)
		}
	}
	return keys, nil
}

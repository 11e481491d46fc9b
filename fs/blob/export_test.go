package blob

import cdk "gocloud.dev/blob"

// NewPortable is New without the special path for S3.
func NewPortable(bucket *cdk.Bucket) *FS {
	return &FS{bucket: bucket, store: portableStore{bucket}, name: "portable://"}
}

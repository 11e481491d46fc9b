//go:build !ckpt_remote

package main

import (
	"context"
	"errors"
	"regexp"

	"github.com/ckpt/ckpt/fs"
)

// resemblesURL also matches a URL with a slip in its "://". Taken as a path, a URL would
// keep the checkpoints on a disk that goes away with the job.
var resemblesURL = regexp.MustCompile(`(?i)://|^\s*(\w+:/|(s3a?|gs|azblob|hdfs|file)(:|//))`)

// openStore knows only local disk, because the cloud SDKs take minutes to compile.
func openStore(_ context.Context, root string) (fsys fs.FS, closeFS func() error, err error) {
	if root == "" || resemblesURL.MatchString(root) {
		return nil, nil, errors.New("-root must be a local path; for URLs, build with -tags ckpt_remote")
	}
	return fs.Local(root), func() error { return nil }, nil
}

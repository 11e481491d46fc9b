package blob_test

import (
	"testing"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
)

func TestS3Conformance(t *testing.T) {
	fstest.TestFS(t, func(t *testing.T) fs.FS { return newRoot(t).open(t) })
}

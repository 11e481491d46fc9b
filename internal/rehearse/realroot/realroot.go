// Package realroot keeps whatever `ckpt rehearse` has started from changing a real root.
// Such a process is killed on purpose, and may run beside the real job.
package realroot

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

// ScratchVar is the environment variable that names a rehearsal's scratch folder.
const ScratchVar = "CKPT_REHEARSAL"

var errRealRoot = errors.New(ScratchVar + " is set, and a rehearsal writes to no real root; only the Python package can be rehearsed")

// CheckNoRehearsal comes before a request that makes another process write to its root.
func CheckNoRehearsal() error {
	if os.Getenv(ScratchVar) != "" {
		return errRealRoot
	}
	return nil
}

// CheckWritable refuses a root outside the scratch folder of the rehearsal that this process is in.
func CheckWritable(root fs.FS) error {
	if scratch := os.Getenv(ScratchVar); scratch != "" && !strings.HasPrefix(root.String(), scratch+"/") {
		return errRealRoot
	}
	return nil
}

// Guard returns root, or a view that fails every write if CheckWritable refuses it.
func Guard(root fs.FS) fs.FS {
	if CheckWritable(root) == nil {
		return root
	}
	if _, hasRename := root.(fs.DirFS); hasRename { // which decides how a root is read
		return readOnlyDirs{readOnly{root}}
	}
	return readOnly{root}
}

type readOnly struct{ fs.FS }

func (readOnly) Create(context.Context, string, int64, func(io.Writer) error) error {
	return errRealRoot
}

func (readOnly) Remove(context.Context, string) error { return errRealRoot }

type readOnlyDirs struct{ readOnly }

func (readOnlyDirs) Mkdir(context.Context, string) error { return errRealRoot }

func (readOnlyDirs) Rename(context.Context, string, string) error { return errRealRoot }

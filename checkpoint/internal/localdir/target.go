package localdir

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/realpath"
)

// CheckOutsideRoot refuses a target that is, or lies below, one of the names that ckpt
// uses in root. Files put there would pass for a checkpoint, or be swept away. A root
// that is not a local folder has no such names.
func CheckOutsideRoot(target, root string) error {
	rootInfo, err := os.Stat(root)
	if err != nil {
		return nil
	}
	name, err := realpath.Of(target)
	if err != nil {
		return err
	}
	for ; name != filepath.Dir(name); name = filepath.Dir(name) {
		parent, err := os.Stat(filepath.Dir(name))
		if err == nil && os.SameFile(parent, rootInfo) && format.IsReserved(filepath.Base(name)) {
			return fmt.Errorf("cannot restore into %s: the name %s belongs to the root %s", target, filepath.Base(name), root)
		}
	}
	return nil
}

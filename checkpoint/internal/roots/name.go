package roots

import (
	"path/filepath"

	"github.com/ckpt/ckpt/fs"
)

// FullName returns a path or URL that means the same in any working folder.
func FullName(fsys fs.FS) string {
	if _, isLocal := fsys.(*fs.LocalFS); isLocal {
		if abs, err := filepath.Abs(fsys.String()); err == nil {
			return abs
		}
	}
	return fsys.String()
}

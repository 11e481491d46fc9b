package server

import (
	"path"
	"path/filepath"
	"reflect"
	"strings"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/realpath"
)

// overlap reports whether two roots are the same, or one lies inside the other.
func overlap(a, b fs.FS) bool {
	first, second := canonicalName(a), canonicalName(b)
	isSameValue := reflect.ValueOf(a).Comparable() && a == b
	return isSameValue || first != "" && second != "" && (strings.HasPrefix(first, second) || strings.HasPrefix(second, first))
}

// canonicalName ends with a slash. It is empty for a store whose name says nothing.
func canonicalName(root fs.FS) string {
	name := root.String()
	if scheme, rest, isURL := strings.Cut(name, "://"); isURL {
		rest, _, _ = strings.Cut(rest, "?")
		return strings.TrimSuffix(path.Clean(scheme+":/"+rest), "/") + "/"
	}
	if _, isLocal := root.(*fs.LocalFS); !isLocal {
		return ""
	}
	resolved, err := realpath.Of(name)
	if err != nil {
		resolved = name // Open will fail with the cause
	}
	return strings.TrimSuffix(filepath.ToSlash(resolved), "/") + "/"
}

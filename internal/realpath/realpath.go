// Package realpath tells where a local path leads, even before it exists.
package realpath

import "path/filepath"

// Of returns an absolute path in which the folders that exist are no links.
func Of(name string) (string, error) {
	name, err := filepath.Abs(name)
	if err != nil {
		return "", err
	}
	if resolved, err := filepath.EvalSymlinks(name); err == nil || name == filepath.Dir(name) {
		return resolved, err
	}
	parent, err := Of(filepath.Dir(name))
	return filepath.Join(parent, filepath.Base(name)), err
}

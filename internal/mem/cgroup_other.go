//go:build !linux

package mem

// CheckRoom knows of no limit outside Linux.
func CheckRoom(int64) error { return nil }

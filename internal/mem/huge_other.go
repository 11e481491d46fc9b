//go:build !linux

package mem

// AdviseHugePages does nothing outside Linux.
func AdviseHugePages([]byte) {}

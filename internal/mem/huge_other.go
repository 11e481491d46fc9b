//go:build !linux

package mem

func adviseHugeMapping([]byte) {}

// AdviseHugePages does nothing outside Linux.
func AdviseHugePages([]byte) {}

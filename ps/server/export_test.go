package server

import "testing"

// SetFreeMemory lasts until the end of the test.
func SetFreeMemory(t *testing.T, bytes int64) (real int64) {
	probe := freeMemory
	t.Cleanup(func() { freeMemory = probe })
	freeMemory = func() int64 { return bytes }
	return probe()
}

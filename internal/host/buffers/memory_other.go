//go:build !linux

package buffers

import "os"

func createMemoryFile() (*os.File, error) {
	file, err := os.CreateTemp("", "ckpt-memory-")
	if err != nil {
		return nil, err
	}
	return file, os.Remove(file.Name())
}

func allocatePage(page []byte) { clear(page) }

func freePages(*os.File, int64, int64) {}

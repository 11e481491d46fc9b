//go:build !linux || !(amd64 || arm64)

package fs

import "os"

func readDirect(file *os.File, p []byte, offset int64) (int, error) { return file.ReadAt(p, offset) }

func writeDirect(file *os.File, p []byte, offset int64) (int, error) { return file.WriteAt(p, offset) }

//go:build !linux

package fs

import (
	"errors"
	"os"
)

// Outside Linux every transfer goes through the page cache.

func setDirect(*os.File, bool) bool         { return false }
func preallocate(*os.File, int64) bool      { return false }
func startWriteback(*os.File, int64, int64) {}
func isCached(*os.File, int64, int64) bool  { return true }

// Nor is there a sync of a whole filesystem that reports errors.

func canSyncFilesystem(*os.File) bool { return false }
func syncFilesystem(*os.File) error   { return errors.ErrUnsupported }

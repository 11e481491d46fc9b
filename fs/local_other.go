//go:build !linux

package fs

import "os"

// Outside Linux every transfer goes through the page cache.

func setDirect(*os.File, bool) bool         { return false }
func preallocate(*os.File, int64) bool      { return false }
func startWriteback(*os.File, int64, int64) {}
func isCached(*os.File, int64, int64) bool  { return true }

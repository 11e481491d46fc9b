// Package compat holds the tests of what releases promise: that programs written
// against one keep compiling, that its clients and servers keep understanding
// ours, and that what it stored keeps loading.
//
// Each release has a folder in testdata/releases, and the tests compare the
// module with all of them. Additions pass; they become promises when the next
// release is recorded:
//
//	go test ./internal/testing/compat -run TestRecordRelease -release NAME
package compat

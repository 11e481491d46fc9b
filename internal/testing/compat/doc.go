// Package compat holds the tests of what releases promise: that programs written
// against one keep compiling, and that what they stored keeps loading.
package compat

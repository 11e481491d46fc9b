// Package wire holds the HDFS messages that writing a block needs. The client library
// keeps its own copies internal.
package wire

//go:generate go run github.com/bufbuild/buf/cmd/buf@v1.75.0 generate

//go:build !amd64 || purego

package codec

func unzipVectors(_, _, _ []byte) int { return 0 }

func zipVectors(_, _, _ []byte) int { return 0 }

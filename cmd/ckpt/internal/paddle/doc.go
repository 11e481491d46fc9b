// Package paddle reads the files that PaddlePaddle writes: LoDTensor records,
// pickled state dictionaries, train status and parameter-server text dumps.
//
// Every reader takes untrusted input. None executes anything, none allocates on
// the word of a length field, and the binary ones locate tensor data without
// loading it. docs/reference/guarantees.md states their limits.
//
// It only reads: package importer decides what becomes of a file.
package paddle

// Package convert moves state into and out of checkpoints, and compares them:
// import from PyTorch, safetensors and Paddle, export to safetensors, diff and key lookup.
//
// An import checks all of its input before anything touches a store. Export, diff
// and lookup only read the checkpoints that they are given.
//
// Each file is named for the command that it serves, with two exceptions. arrays.go
// shows any part as named arrays to export, diff and show. The weights files decide, for
// all commands, which safetensors files form a model. A new input format needs a case
// in import_recognize.go and in addFile, and an import file of its own.
package convert

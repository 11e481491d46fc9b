// Package convert moves state into and out of checkpoints, and compares them:
// import from safetensors and Paddle, export to safetensors, diff and key lookup.
//
// An import checks all of its input before anything touches a store. Export, diff
// and lookup only read the checkpoints that they are given.
//
// Each file is named for the command that it serves, except arrays.go, which shows
// any part as named arrays to both export and diff. A new input format needs a case
// in import_recognize.go and in addFile, and an import file of its own.
package convert

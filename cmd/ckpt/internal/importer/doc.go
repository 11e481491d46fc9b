// Package importer turns the files of PyTorch, safetensors and Paddle into the parts of a
// checkpoint. It checks all of its input before anything touches a store.
//
// A new input format needs a case in recognize.go and in addFile, and a file of its own.
package importer

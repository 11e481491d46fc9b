// Package weights decides which safetensors files form a model, on disk or in a checkpoint,
// and joins the slices that DCP's ranks wrote. Every command goes by it.
package weights

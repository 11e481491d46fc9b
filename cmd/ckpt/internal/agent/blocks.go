package agent

import (
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
)

// blocks lists tensors, or pieces of them, that lie in the shared memory. It is in
// columns, which both sides handle several times as fast as a list of objects.
type blocks struct {
	Names     []string `json:"names"`
	Positions []int64  `json:"positions"`
	// FormIndexes point into Forms.
	FormIndexes []int  `json:"form_indexes"`
	Forms       []form `json:"forms"`
}

type form struct {
	DType tensor.DType `json:"dtype"`
	Shape []int64      `json:"shape"`
	// Shard is nil for a whole tensor.
	Shard *tensor.Shard `json:"shard"`
}

// each visits the blocks, once it has checked that they lie in memory.
func (b blocks) each(memory []byte, visit func(name string, form *form, data []byte) error) error {
	if len(b.Positions) != len(b.Names) || len(b.FormIndexes) != len(b.Names) {
		return usagef("the columns of the blocks differ in length")
	}
	for i, name := range b.Names {
		if b.FormIndexes[i] < 0 || b.FormIndexes[i] >= len(b.Forms) {
			return usagef("tensor %q: there is no form %d", name, b.FormIndexes[i])
		}
		form, position := &b.Forms[b.FormIndexes[i]], b.Positions[i]
		size, err := safetensors.SizeOf(string(form.DType), form.Shape)
		if err != nil {
			return usagef("tensor %q: %v", name, err)
		}
		if position < 0 || position > int64(len(memory))-size {
			return usagef("tensor %q: %d bytes at %d lie outside the shared memory", name, size, position)
		}
		if err := visit(name, form, memory[position:position+size]); err != nil {
			return err
		}
	}
	return nil
}

// scope wraps the blocks without a copy.
func (b blocks) scope(memory []byte) (*tensor.Scope, error) {
	scope := new(tensor.Scope)
	return scope, b.each(memory, func(name string, form *form, data []byte) error {
		t, err := tensor.FromBytes(form.DType, data, form.Shape...)
		switch {
		case err != nil:
		case form.Shard != nil:
			err = scope.AddShard(name, t, *form.Shard)
		default:
			err = scope.Add(name, t)
		}
		if err != nil {
			return usageError{err}
		}
		return nil
	})
}

package agent

import (
	"fmt"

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

// scopes wraps the blocks without a copy. A name that comes again, as when two
// pieces of one tensor are read, goes into the next scope.
func (b blocks) scopes(memory []byte) ([]*tensor.Scope, error) {
	if len(b.Positions) != len(b.Names) || len(b.FormIndexes) != len(b.Names) {
		return nil, usagef("the columns of the blocks differ in length")
	}
	scopes := []*tensor.Scope{new(tensor.Scope)}
	for i, name := range b.Names {
		free := 0
		for free < len(scopes) && scopes[free].Get(name) != nil {
			free++
		}
		if free == len(scopes) {
			scopes = append(scopes, new(tensor.Scope))
		}
		if err := b.addTo(scopes[free], i, memory); err != nil {
			return nil, usagef("tensor %q: %v", name, err)
		}
	}
	return scopes, nil
}

func (b blocks) addTo(scope *tensor.Scope, i int, memory []byte) error {
	if b.FormIndexes[i] < 0 || b.FormIndexes[i] >= len(b.Forms) {
		return fmt.Errorf("there is no form %d", b.FormIndexes[i])
	}
	form, position := b.Forms[b.FormIndexes[i]], b.Positions[i]
	size, err := safetensors.SizeOf(string(form.DType), form.Shape)
	if err != nil {
		return err
	}
	if position < 0 || position > int64(len(memory))-size {
		return fmt.Errorf("%d bytes at %d lie outside the shared memory", size, position)
	}
	t, err := tensor.FromBytes(form.DType, memory[position:position+size], form.Shape...)
	if err != nil {
		return err
	}
	if form.Shard != nil {
		return scope.AddShard(b.Names[i], t, *form.Shard)
	}
	return scope.Add(b.Names[i], t)
}

package buffers

import (
	"cmp"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
)

// Each visits the blocks, once it has checked that they lie in the buffer.
func (b *Buffer) Each(blocks wire.Blocks, visit func(name string, form *wire.Form, data []byte) error) error {
	return blocks.Each(func(name string, form *wire.Form, position int64) error {
		size, err := safetensors.SizeOf(string(form.DType), form.Shape)
		if err != nil {
			return wire.Usagef("tensor %q: %v", name, err)
		}
		if position < 0 || position > b.Size()-size {
			return wire.Usagef("tensor %q: %d bytes at %d lie outside the shared memory", name, size, position)
		}
		return visit(name, form, b.data[position:position+size])
	})
}

// Scope wraps the blocks without a copy.
func (b *Buffer) Scope(blocks wire.Blocks) (*tensor.Scope, error) {
	scope := new(tensor.Scope)
	return scope, b.Each(blocks, func(name string, form *wire.Form, data []byte) error {
		t, err := tensor.FromBytes(form.DType, data, form.Shape...)
		switch {
		case err != nil:
		case form.Shard != nil:
			err = scope.AddShard(name, t, *form.Shard)
		default:
			err = scope.Add(name, t)
		}
		return wire.AsUsage(cmp.Or(err, scope.SetRole(name, form.Role)))
	})
}

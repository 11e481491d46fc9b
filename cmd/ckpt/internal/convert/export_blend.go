package convert

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/blend"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/numbers"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A Blend says how an export changes the floats of 16 bits or more. The zero value keeps their bits.
type Blend struct {
	// With are the other checkpoints of an average. All but floats comes from the exported one.
	With []*checkpoint.Checkpoint
	// DType is what ParseFloatType returns, or empty.
	DType string
}

// floatNames has PyTorch's name of each type first.
var floatNames = map[string][]string{
	"F16":  {"float16", "f16", "fp16", "half"},
	"BF16": {"bfloat16", "bf16"},
	"F32":  {"float32", "f32", "fp32"},
	"F64":  {"float64", "f64", "fp64", "double"},
}

// ParseFloatType takes a name such as bfloat16, BF16 or torch.bfloat16.
func ParseFloatType(text string) (string, error) {
	text = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "torch.")
	for dtype, names := range floatNames {
		for _, name := range names {
			if name == text {
				return dtype, nil
			}
		}
	}
	return "", fmt.Errorf("%q is not float16, bfloat16, float32 or float64", text)
}

// apply changes the arrays of c, which are by name. find makes the same selection in another checkpoint.
func (b Blend) apply(c *checkpoint.Checkpoint, arrays map[string]array, find func(*checkpoint.Checkpoint) (map[string]array, error)) (notes []string, err error) {
	if len(b.With) == 0 && b.DType == "" {
		return nil, nil
	}
	sources := map[string][]blend.Source{}
	for _, other := range b.With {
		found, err := find(other)
		if err != nil {
			return nil, err
		}
		for _, name := range unionOfKeys(arrays, found) {
			if change := changeOf(name, found, arrays, array.describe); change.Before != change.After {
				return nil, fmt.Errorf("%s cannot be averaged: it is %s in checkpoint %d, and %s in checkpoint %d",
					name, cmp.Or(change.Before, "missing"), other.Info.Number, cmp.Or(change.After, "missing"), c.Info.Number)
			}
			sources[name] = append(sources[name], found[name].source())
		}
	}
	var kept []string
	for _, name := range unionOfKeys(arrays, nil) {
		a := arrays[name]
		switch isFloat := numbers.IsWideFloat(a.dtype) && a.table == ""; {
		case isFloat && (len(b.With) > 0 || a.dtype != b.DType):
			arrays[name] = a.blendedWith(sources[name], cmp.Or(b.DType, a.dtype))
		case isFloat:
		case len(b.With) > 0 && (a.table != "" || strings.ContainsAny(a.dtype, "FC")):
			return nil, fmt.Errorf("%s cannot be averaged: it is %s, and no tensor of real floats of 16 bits or more; leave it out with --exclude", name, a.describe())
		case len(b.With) > 0 || a.table != "" || strings.ContainsAny(a.dtype, "FC"):
			kept = append(kept, name)
		}
	}
	if len(kept) > 0 {
		notes = []string{fmt.Sprintf("kept %s as in checkpoint %d, such as %s (%s)", english.Plural(len(kept), "tensor", ""), c.Info.Number, kept[0], arrays[kept[0]].dtype)}
	}
	return notes, nil
}

func (a array) source() blend.Source {
	if a.stored != nil {
		return blend.Source{Stored: a.stored}
	}
	return blend.Source{Open: func(ctx context.Context) (io.Reader, func()) { return readArrays(ctx, []array{a}) }}
}

func (a array) blendedWith(others []blend.Source, dtype string) array {
	elements := a.size * 8 / safetensors.Bits(a.dtype)
	a.blended = &blend.Tensor{Name: a.names[ownName], From: a.dtype, To: dtype, Elements: elements, Sources: append(others, a.source())}
	a.dtype, a.size, a.stored, a.write = dtype, elements*safetensors.Bits(dtype)/8, nil, nil
	return a
}

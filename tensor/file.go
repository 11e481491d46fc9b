package tensor

import (
	"cmp"
	"io"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// Encode writes tensors as one safetensors file.
func Encode(w io.Writer, tensors map[string]*Tensor) error {
	var scope Scope
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		if err := scope.Add(name, tensors[name]); err != nil {
			return err
		}
	}
	f, err := layOut(scope.persistables)
	if err != nil {
		return err
	}
	return f.write(w)
}

// Decode reads a safetensors file of the given size. It takes a header of up to
// 100 MB, 1,048,576 tensors and 64 dimensions.
func Decode(r io.Reader, size int64) (map[string]*Tensor, error) {
	entries, err := safetensors.ReadHeader(r, size)
	if err != nil {
		return nil, err
	}
	tensors := make(map[string]*Tensor, len(entries))
	for _, e := range entries {
		tensors[e.Name] = New(DType(e.DType), e.Shape...)
		if _, err := io.ReadFull(r, tensors[e.Name].data); err != nil {
			return nil, err
		}
	}
	return tensors, nil
}

// A file is variables laid out as a safetensors file. Its slices run in parallel.
type file struct {
	name      string
	header    []byte
	size      int64
	variables []*variable
	entries   []safetensors.Entry
	data      [][]byte
}

// layOut puts whole pages first, so that they stay aligned for direct I/O, and then
// wide elements before narrow ones, so that all elements do.
func layOut(variables []*variable) (*file, error) {
	alignment := func(v *variable) int64 {
		if len(v.value.data)%mem.PageSize == 0 {
			return mem.PageSize
		}
		return safetensors.Bits(string(v.dtype))
	}
	f := &file{variables: slices.Clone(variables), entries: make([]safetensors.Entry, len(variables)), data: make([][]byte, len(variables))}
	slices.SortStableFunc(f.variables, func(a, b *variable) int { return cmp.Compare(alignment(b), alignment(a)) })
	for i, v := range f.variables {
		f.data[i] = v.value.data
		f.entries[i] = safetensors.Entry{Name: v.name, DType: string(v.dtype), Shape: v.shape, Size: int64(len(v.value.data))}
		f.size += f.entries[i].Size
	}
	align := 8
	if f.size >= 1<<20 {
		align = mem.PageSize
	}
	var err error
	f.header, err = safetensors.EncodeHeader(f.entries, align)
	f.size += int64(len(f.header))
	return f, err
}

func (f *file) write(w io.Writer) error {
	_, err := w.Write(f.header)
	for i := 0; i < len(f.data) && err == nil; i++ {
		_, err = w.Write(f.data[i])
	}
	return err
}

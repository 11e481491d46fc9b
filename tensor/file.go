package tensor

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A file is variables laid out as a safetensors file. Its slices run in parallel.
type file struct {
	name      string
	header    []byte
	size      int64
	variables []*variable
	entries   []safetensors.Entry
	data      [][]byte
	roles     []health.Role
}

// isLargeAndRagged reports whether a tensor is worth a file, and ends within a page, though not within a word.
func isLargeAndRagged(size int) bool {
	return size >= minFileSize && size%mem.PageSize != 0 && size%8 == 0
}

// layOut puts whole pages first and then a large ragged tensor, so that they stay aligned for
// direct I/O, and then wide elements before narrow ones, so that all elements do.
func layOut(variables []*variable) (*file, error) {
	alignment := func(v *variable) int64 {
		switch size := len(v.value.data); {
		case size%mem.PageSize == 0:
			return mem.PageSize
		case isLargeAndRagged(size):
			return mem.PageSize - 1
		}
		return safetensors.Bits(string(v.dtype))
	}
	f := &file{variables: slices.Clone(variables), entries: make([]safetensors.Entry, len(variables)), data: make([][]byte, len(variables))}
	slices.SortStableFunc(f.variables, func(a, b *variable) int { return cmp.Compare(alignment(b), alignment(a)) })
	for i, v := range f.variables {
		f.data[i], f.roles = v.value.data, append(f.roles, v.role)
		f.entries[i] = safetensors.Entry{Name: v.name, DType: string(v.dtype), Shape: v.shape, Size: int64(len(v.value.data))}
		f.size += f.entries[i].Size
	}
	f.nameSiblingsApart()
	align := 8
	if f.size >= 1<<20 {
		align = mem.PageSize
	}
	var err error
	f.header, err = safetensors.EncodeHeader(f.entries, align)
	f.size += int64(len(f.header))
	return f, err
}

// nameSiblingsApart keeps the file valid safetensors. Readers find shards by the share's Meta.
func (f *file) nameSiblingsApart() {
	if !slices.ContainsFunc(f.variables, func(v *variable) bool { return v.shard != nil }) {
		return
	}
	taken := make(map[string]bool, len(f.entries))
	for i, v := range f.variables {
		for taken[f.entries[i].Name] {
			f.entries[i].Name += fmt.Sprintf("@%v", v.shard.Offset)
		}
		taken[f.entries[i].Name] = true
	}
}

func (f *file) write(w io.Writer) error {
	_, err := w.Write(f.header)
	for i := 0; i < len(f.data) && err == nil; i++ {
		_, err = w.Write(f.data[i])
	}
	return err
}

func (f *file) scan() health.Scanner {
	arrays := make([]finite.Array, len(f.entries))
	for i, e := range f.entries {
		arrays[i] = finite.Array{Name: f.variables[i].name, DType: e.DType, Offset: e.Offset, Size: e.Size, Role: f.roles[i]}
	}
	return finite.Arrays(arrays...)
}

package convert

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/blend"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
)

// An array is a tensor of a checkpoint, or a piece of a table seen as one.
type array struct {
	// names are its own name, that with the part before it, and that with the
	// part and the file. The last is unique in a checkpoint.
	names [3]string
	dtype string
	shape []int64
	size  int64

	// file and metadata are those of the safetensors file that it comes from, if known.
	file     string
	metadata map[string]string
	// table is the part that it is a piece of, if that is a table.
	table string
	// statePath is its path in a Python state, and tiedPaths its others. Only a selection sets them.
	statePath string
	tiedPaths []string

	// The first of these that is set gives the data.
	blended *blend.Tensor
	stored  *tensor.Stored
	write   func(ctx context.Context, w io.Writer) error
}

var le = binary.LittleEndian

// Positions in array.names.
const (
	ownName = iota
	nameWithPart
	nameWithFile
)

// uniqueName returns the first position in names, from least on, at which no two
// arrays have the same name.
func uniqueName(arrays []array, least int) int {
	for position := least; position < nameWithFile; position++ {
		seen := map[string]bool{}
		for _, a := range arrays {
			seen[a.names[position]] = true
		}
		if len(seen) == len(arrays) {
			return position
		}
	}
	return nameWithFile
}

// arraysOf lists what a part holds, merged over ranks and deltas, and tells what it passed over.
func arraysOf(ctx context.Context, part string, src *checkpoint.Source, choice fileChoice) (arrays []array, notes []string, err error) {
	switch {
	case tableformat.IsTable(src):
		arrays, err = tableArrays(part, src)
		notes = NoteMissingBase(part, src)
	case src.Shares[0].Kind == tensor.Kind:
		arrays, err = tensorArrays(ctx, part, src)
	default:
		return openStoredFolder(part, src).arrays(ctx, choice)
	}
	return arrays, notes, err
}

// NoteMissingBase warns of a part that holds only some of a table's rows.
func NoteMissingBase(part string, src *checkpoint.Source) []string {
	if table, err := ps.OpenStored(src); err != nil || !table.LacksBase {
		return nil
	}
	return []string{part + " is a delta export that names no base, so it has only the rows that had changed"}
}

func arrayNames(part, file, name string) [3]string {
	return [3]string{name, part + "/" + name, path.Join(part, file) + "/" + name}
}

func storedArray(part string, t *tensor.Stored) array {
	return array{names: arrayNames(part, "", t.Name), dtype: string(t.DType), shape: t.Shape, size: t.Size(), stored: t}
}

func tensorArrays(ctx context.Context, part string, src *checkpoint.Source) ([]array, error) {
	tensors, err := tensor.Catalog(ctx, src)
	if err != nil || len(tensors) == 0 {
		return nil, err
	}
	// Only an import has metadata. It has one rank, and writes the same into each file.
	var metadata map[string]string
	if share := src.Shares[0]; len(src.Shares) == 1 && weights.IsSafetensorsName(share.Files[0].Name()) {
		header, err := storedWeightFile(share.Files[0], share.Files[0].Name(), 0).ReadHeader(ctx)
		if err != nil {
			return nil, err
		}
		metadata = header.Metadata
	}
	arrays := make([]array, len(tensors))
	for i, t := range tensors {
		arrays[i] = storedArray(part, t)
		arrays[i].file, arrays[i].metadata = part, metadata
	}
	return arrays, nil
}

// fileName names a file uniquely within its part.
func fileName(src *checkpoint.Source, share *checkpoint.Share, file *checkpoint.StoredFile) string {
	if len(src.Shares) > 1 {
		return fmt.Sprintf("rank-%d/%s", share.Rank, file.Name())
	}
	return file.Name()
}

func tableArrays(part string, src *checkpoint.Source) ([]array, error) {
	table, err := ps.OpenStored(src)
	if err != nil {
		return nil, err
	}
	description, err := encodeDescription(src, table)
	metadata := map[string]string{weights.TableKeyPrefix + part: string(description)}
	if table.LacksBase {
		metadata = nil // it must not pass for the whole table
	}
	var arrays []array
	add := func(name, dtype string, shape []int64, write func(context.Context, io.Writer) error) {
		name = part + "." + name
		size, sizeErr := safetensors.SizeOf(dtype, shape)
		err = cmp.Or(err, sizeErr)
		arrays = append(arrays, array{names: [3]string{name, name, name}, dtype: dtype, shape: shape, size: size, table: part, metadata: metadata, write: write})
	}
	if table.Dense != nil {
		for _, name := range table.Dense.Arrays() {
			add(name, "F32", []int64{table.Rows}, func(ctx context.Context, w io.Writer) error { return writeDense(ctx, w, table, name) })
		}
		return arrays, err
	}
	add("keys", "U64", []int64{table.Rows}, writeSparse(table, func(b []byte, key uint64, _ []float32) []byte {
		return le.AppendUint64(b, key)
	}))
	add("rows", "F32", []int64{table.Rows, int64(table.Sparse.Layout().RowWidth)}, writeSparse(table, func(b []byte, _ uint64, row []float32) []byte {
		for _, value := range row {
			b = le.AppendUint32(b, math.Float32bits(value))
		}
		return b
	}))
	return arrays, err
}

func writeDense(ctx context.Context, w io.Writer, table *ps.Stored, name string) error {
	size := table.Dense.Size
	buffer := make([]float32, min(size, 4<<20))
	for start := 0; start < size; start += len(buffer) {
		values := buffer[:min(len(buffer), size-start)]
		if err := table.ReadArray(ctx, name, start, values); err != nil {
			return err
		}
		if err := binary.Write(w, le, values); err != nil {
			return err
		}
	}
	return nil
}

// writeSparse returns a function that writes what encode appends for each row.
func writeSparse(table *ps.Stored, encode func(b []byte, key uint64, row []float32) []byte) func(context.Context, io.Writer) error {
	return func(ctx context.Context, w io.Writer) error {
		out, rows := bufio.NewWriterSize(w, 1<<20), int64(0)
		err := table.Scan(ctx, func(key uint64, row []float32) error {
			rows++
			_, err := out.Write(encode(out.AvailableBuffer(), key, row))
			return err
		})
		if err == nil && rows != table.Rows {
			err = fmt.Errorf("%w: a table has %d rows instead of %d", checkpoint.ErrCorrupt, rows, table.Rows)
		}
		return cmp.Or(err, out.Flush())
	}
}

// writeArrays writes the data of the arrays, one after another.
func writeArrays(ctx context.Context, w io.Writer, arrays []array) (err error) {
	for len(arrays) > 0 && err == nil {
		// Tensors go together, so that small ones that share a chunk fetch it once.
		switch {
		case arrays[0].blended != nil:
			err = blend.Write(ctx, w, takeRun(&arrays, func(a array) *blend.Tensor { return a.blended }))
		case arrays[0].stored != nil:
			err = tensor.Concat(ctx, w, takeRun(&arrays, func(a array) *tensor.Stored { return a.stored })...)
		default:
			err, arrays = arrays[0].write(ctx, w), arrays[1:]
		}
	}
	return err
}

// takeRun removes the first arrays for as long as they have that field, and returns those fields.
func takeRun[T any](arrays *[]array, field func(array) *T) (run []*T) {
	for ; len(*arrays) > 0 && field((*arrays)[0]) != nil; *arrays = (*arrays)[1:] {
		run = append(run, field((*arrays)[0]))
	}
	return run
}

// readArrays streams the data of the arrays until stop is called.
func readArrays(ctx context.Context, arrays []array) (data io.Reader, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.CloseWithError(writeArrays(ctx, w, arrays))
	}()
	return bufio.NewReaderSize(r, 64<<10), func() {
		cancel()
		r.CloseWithError(context.Canceled)
		<-done
	}
}

// entry gives the array the name at that position in its names.
func (a array) entry(position int) safetensors.Entry {
	return safetensors.Entry{Name: a.names[position], DType: a.dtype, Shape: a.shape, Size: a.size}
}

func (a array) describe() string { return fmt.Sprintf("%s %v", a.dtype, a.shape) }

func (a array) hasShapeOf(b array) bool { return slices.Equal(a.shape, b.shape) }

func encodeDescription(src *checkpoint.Source, table *ps.Stored) ([]byte, error) {
	if table.Dense != nil {
		pieces, err := tableformat.OpenPieces(src)
		if err != nil {
			return nil, err
		}
		return json.Marshal(weights.TableDescription{Dense: table.Dense, Scalars: &pieces[0].Scalars})
	}
	chains, err := tableformat.OpenChains(src)
	if err != nil {
		return nil, err
	}
	return json.Marshal(weights.TableDescription{Sparse: table.Sparse, Dates: tableformat.LatestDates(chains)})
}

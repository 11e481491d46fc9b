package convert

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

type (
	tree    map[string]string
	tensors map[string]*tensor.Tensor
)

// write makes a directory of the files and returns its path.
func (files tree) write(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, data := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(data), 0o644))
	}
	return dir
}

func vector(values ...float32) *tensor.Tensor { return tensor.Of(values, int64(len(values))) }

// file returns the tensors as a safetensors file.
func (ts tensors) file(t *testing.T) string {
	t.Helper()
	var entries []safetensors.Entry
	var data []byte
	for _, name := range slices.Sorted(maps.Keys(ts)) {
		one := ts[name]
		entries = append(entries, safetensors.Entry{Name: name, DType: string(one.DType()), Shape: one.Shape(), Size: int64(len(one.Bytes()))})
		data = append(data, one.Bytes()...)
	}
	header, err := safetensors.EncodeHeader(entries, 8)
	require.NoError(t, err)
	return string(header) + string(data)
}

func decodeFile(t *testing.T, file []byte) tensors {
	t.Helper()
	header, err := safetensors.Read(bytes.NewReader(file), int64(len(file)))
	require.NoError(t, err)
	decoded := tensors{}
	for _, e := range header.Entries {
		decoded[e.Name] = tensor.New(tensor.DType(e.DType), e.Shape...)
		copy(decoded[e.Name].Bytes(), file[e.Offset:])
	}
	return decoded
}

func (ts tensors) part(t *testing.T, name string) checkpoint.Part {
	t.Helper()
	scope := new(tensor.Scope)
	for name, value := range ts {
		require.NoError(t, scope.Add(name, value))
	}
	return checkpoint.Part{Name: name, State: scope}
}

// record returns a LoDTensor record of a short float32 vector.
func record(values ...float32) string {
	data, _ := binary.Append(append(make([]byte, 16), 4, 0, 0, 0, 8, 5, 16, byte(len(values))), le, values)
	return string(data)
}

func gzipped(text string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return out.String()
}

// A root is a store with a writer.
type root struct {
	checkpoint.Store
	saver *checkpoint.Saver
}

func newRoot(t *testing.T, options checkpoint.Options) root {
	t.Helper()
	return openRoot(t, memfs.NewDisk(), options)
}

func openRoot(t *testing.T, fsys fs.FS, options checkpoint.Options) root {
	t.Helper()
	saver, err := checkpoint.Open(t.Context(), fsys, options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, saver.Close()) })
	return root{checkpoint.Store{FS: fsys}, saver}
}

func (r root) save(t *testing.T, status trainstatus.Status, parts ...checkpoint.Part) *checkpoint.Checkpoint {
	t.Helper()
	info, err := r.saver.SaveCheckpoint(t.Context(), status, parts...)
	require.NoError(t, err)
	c, err := r.Inspect(t.Context(), info.Number)
	require.NoError(t, err)
	return c
}

// imported imports into a new root.
func imported(t *testing.T, opts importer.Options, inputs ...string) (root, *checkpoint.Checkpoint) {
	t.Helper()
	im, err := importer.Read(t.Context(), inputs, opts)
	require.NoError(t, err)
	r := newRoot(t, checkpoint.Options{})
	return r, r.save(t, im.Status, im.Parts...)
}

// exported exports and decodes the result.
func exported(t *testing.T, c *checkpoint.Checkpoint, opts ExportOptions) tensors {
	t.Helper()
	export, err := PlanExport(t.Context(), c, opts)
	require.NoError(t, err)
	var out bytes.Buffer
	require.NoError(t, export.Write(t.Context(), &out))
	require.EqualValues(t, export.Size, out.Len())
	return decodeFile(t, out.Bytes())
}

// floats returns the values of float32 tensors.
func (ts tensors) floats() map[string][]float32 {
	values := map[string][]float32{}
	for name, t := range ts {
		values[name] = tensor.Values[float32](t)
	}
	return values
}

// newTable returns a table whose rows are two bare floats.
func newTable(t *testing.T, place ps.Place) *ps.SparseTable {
	t.Helper()
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 2, Mode: ps.Geo}, place)
	require.NoError(t, err)
	return table
}

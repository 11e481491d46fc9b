package importer

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// rebuild makes a table from its description and its arrays, which open gives as
// little-endian bytes. Those of a sparse table are "keys" and whole "rows".
func rebuild(encoded []byte, open func(array string) (io.Reader, error)) (builtTable, error) {
	var d weights.TableDescription
	switch err := json.Unmarshal(encoded, &d); {
	case err != nil:
		return builtTable{}, fmt.Errorf("the table's description: %w", err)
	case d.Dense != nil && d.Scalars != nil:
		return rebuildDense(d, open)
	case d.Sparse != nil:
		return rebuildSparse(d, open)
	}
	return builtTable{}, errors.New("the table's description has no settings")
}

func rebuildDense(d weights.TableDescription, open func(string) (io.Reader, error)) (builtTable, error) {
	if err := d.Dense.Validate(); err != nil {
		return builtTable{}, err
	}
	var state []float32
	for _, array := range d.Dense.Arrays() {
		r, err := open(array)
		if err != nil {
			return builtTable{}, err
		}
		data, err := io.ReadAll(r) // so that the description alone cannot demand memory
		if err != nil {
			return builtTable{}, err
		}
		if len(data) != 4*d.Dense.Size {
			return builtTable{}, fmt.Errorf("its array %s has %d bytes, which are not %d floats", array, len(data), d.Dense.Size)
		}
		state = append(state, mem.Values[float32](data)...)
	}
	if err := rowrule.CheckDense("weights", state[:d.Dense.Size], d.Dense.Size); err != nil {
		return builtTable{}, err
	}
	return buildDense(*d.Dense, *d.Scalars, state)
}

func rebuildSparse(d weights.TableDescription, open func(string) (io.Reader, error)) (builtTable, error) {
	builder, err := newSparseBuilder(*d.Sparse)
	if err != nil {
		return builtTable{}, err
	}
	keys, keysErr := open("keys")
	rows, rowsErr := open("rows")
	if err := errors.Join(keysErr, rowsErr); err != nil {
		return builtTable{}, err
	}
	keys, rows = bufio.NewReader(keys), bufio.NewReaderSize(rows, 1<<20)
	for {
		_, keyErr := io.ReadFull(keys, mem.Bytes(builder.record[:rowstore.KeyWidth]))
		_, rowErr := io.ReadFull(rows, mem.Bytes(builder.record.Row()))
		if keyErr == io.EOF && rowErr == io.EOF { //nolint:errorlint // only ReadFull's own EOF is the end
			break
		}
		if err := errors.Join(keyErr, rowErr); err != nil {
			return builtTable{}, fmt.Errorf("its keys and rows of %d floats do not pair up: %w", builder.format.RowWidth, err)
		}
		if err := builder.add(); err != nil {
			return builtTable{}, err
		}
	}
	table, replaced := builder.finish(d.Dates)
	if replaced > 0 {
		return builtTable{}, errors.New("it has a key twice")
	}
	return table, nil
}

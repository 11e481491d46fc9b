package ps

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A description is all that a table has beside its arrays.
type description struct {
	Dense    *DenseConfig  `json:"dense,omitempty"`
	Scalars  *denseScalars `json:"scalars,omitempty"`
	Sparse   *SparseConfig `json:"sparse,omitempty"`
	Day      *int          `json:"day,omitempty"`
	EndedDay *int          `json:"ended_day,omitempty"`
}

// Description returns the table's settings and what it has beside its rows or arrays, in
// JSON, for [Rebuild].
func (s *Stored) Description() ([]byte, error) {
	if s.Dense != nil {
		return json.Marshal(description{Dense: s.Dense, Scalars: &s.pieces[0].denseScalars})
	}
	dates := s.latestDates()
	return json.Marshal(description{Sparse: s.Sparse, Day: dates.day, EndedDay: dates.endedDay})
}

// Rebuild makes a table in memory from a [Stored.Description] and its arrays, which open
// gives as little-endian bytes. Those of a sparse table are "keys" and whole "rows".
func Rebuild(encoded []byte, open func(array string) (io.Reader, error)) (checkpoint.Snapshotter, error) {
	var d description
	switch err := json.Unmarshal(encoded, &d); {
	case err != nil:
		return nil, fmt.Errorf("the table's description: %w", err)
	case d.Dense != nil && d.Scalars != nil:
		return rebuildDense(d, open)
	case d.Sparse != nil:
		return rebuildSparse(d, open)
	}
	return nil, errors.New("the table's description has no settings")
}

func rebuildDense(d description, open func(string) (io.Reader, error)) (*DenseTable, error) {
	if err := d.Dense.Validate(); err != nil {
		return nil, err
	}
	var state []float32
	for _, array := range d.Dense.Arrays() {
		r, err := open(array)
		if err != nil {
			return nil, err
		}
		data, err := io.ReadAll(r) // so that the description alone cannot demand memory
		if err != nil {
			return nil, err
		}
		if len(data) != d.Dense.Size*floatBytes {
			return nil, fmt.Errorf("its array %s has %d bytes, which are not %d floats", array, len(data), d.Dense.Size)
		}
		state = append(state, mem.Values[float32](data)...)
	}
	t, err := NewDenseTable(*d.Dense, Place{})
	if err != nil {
		return nil, err
	}
	t.replaceState(state, *d.Scalars)
	return t, checkDense("weights", state[:t.len], t.len)
}

func rebuildSparse(d description, open func(string) (io.Reader, error)) (*SparseTable, error) {
	t, err := NewSparseTable(*d.Sparse, Place{})
	if err != nil {
		return nil, err
	}
	keys, keysErr := open("keys")
	rows, rowsErr := open("rows")
	if err := errors.Join(keysErr, rowsErr); err != nil {
		return nil, err
	}
	store := rowstore.New(t.format.RowWidth, 1)
	keys, rows = bufio.NewReader(keys), bufio.NewReaderSize(rows, 1<<20)
	record := make(rowstore.Record, rowstore.KeyWidth+t.format.RowWidth)
	for count := int64(0); ; count++ {
		_, keyErr := io.ReadFull(keys, mem.Bytes(record[:rowstore.KeyWidth]))
		_, rowErr := io.ReadFull(rows, mem.Bytes(record.Row()))
		if keyErr == io.EOF && rowErr == io.EOF { //nolint:errorlint // only ReadFull's own EOF is the end
			t.rows, t.dates = rowstore.Cap(store, t.maxRowsInMemory()), dates{d.Day, d.EndedDay}
			if t.Stats().Rows != count {
				return nil, errors.New("it has a key twice")
			}
			t.marked, err = t.markedKeys(t.rows)
			return t, err
		}
		if err := errors.Join(keyErr, rowErr); err != nil {
			return nil, fmt.Errorf("its keys and rows of %d floats do not pair up: %w", t.format.RowWidth, err)
		}
		if err := t.format.checkRows("rows", []uint64{record.Key()}, record.Row()); err != nil {
			return nil, err
		}
		store.Load(record, 0)
	}
}

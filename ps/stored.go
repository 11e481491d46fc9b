package ps

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// Stored is a table in a checkpoint, merged over its servers and deltas.
type Stored struct {
	// Exactly one of Dense and Sparse is set.
	Dense  *DenseConfig  `json:"dense,omitempty"`
	Sparse *SparseConfig `json:"sparse,omitempty"`
	// Servers is the number that saved the table.
	Servers int `json:"servers"`
	// Rows counts the rows of a sparse table, or the elements of a dense one.
	Rows int64 `json:"rows"`
	// Deltas is the most deltas that any server has on top of a full snapshot.
	Deltas int `json:"deltas"`
	// Export is set if the rows were selected for serving.
	Export ExportKind `json:"export,omitempty"`
	// LacksBase marks a delta export that was saved apart from its base, or by the first
	// release. It holds only some rows, and loading it overwrites those and keeps the others.
	LacksBase bool `json:"lacks_base,omitempty"`

	chains [][]*tableformat.Layer // of a sparse table, by server
	pieces []densePiece           // of a dense table, by server
}

// A densePiece is one server's share of a dense table.
type densePiece struct {
	scalars    tableformat.Scalars
	start, end int
	state      *checkpoint.StoredFile
}

// OpenStored describes a stored table without reading its files. It returns
// checkpoint.ErrIncompatible if src is not a whole table.
func OpenStored(src *checkpoint.Source) (*Stored, error) {
	s := &Stored{Servers: len(src.Shares)}
	var err error
	if len(src.Shares) > 0 && src.Shares[0].Kind == tableformat.DenseKind {
		err = s.openDense(src)
	} else {
		err = s.openSparse(src)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Stored) openDense(src *checkpoint.Source) error {
	pieces, err := tableformat.OpenPieces(src)
	if err != nil {
		return err
	}
	for _, p := range pieces {
		var config DenseConfig
		err := json.Unmarshal(p.Config, &config)
		config = config.WithDefaults()
		if err := cmp.Or(err, config.Validate()); err != nil {
			return incompatible.Errorf("table of server %d: %w", p.Server, err)
		}
		if s.Dense == nil {
			s.Dense, s.Rows = &config, int64(config.Size)
		}
		if config.describeShape() != s.describeShape() {
			return incompatible.Errorf("server 0 saved a %s and server %d a %s", s.describeShape(), p.Server, config.describeShape())
		}
		start, end := DenseRange(config.Size, Place(p.Place))
		state, err := p.File((end - start) * len(config.Arrays()))
		if err != nil {
			return err
		}
		s.pieces = append(s.pieces, densePiece{p.Scalars, start, end, state})
	}
	return nil
}

func (s *Stored) openSparse(src *checkpoint.Source) error {
	chains, err := tableformat.OpenChains(src)
	for i := 0; i < len(chains) && err == nil; i++ {
		err = s.addChain(chains[i])
	}
	return err
}

// configOf checks the settings of each layer, and returns those of the newest.
func configOf(chain []*tableformat.Layer) (config SparseConfig, _ error) {
	for _, l := range chain {
		config = SparseConfig{}
		err := json.Unmarshal(l.Config, &config)
		err = cmp.Or(err, config.Validate(), checkOneOf("export", ExportKind(l.Export), "", BaseExport, DeltaExport))
		if err == nil && l.RowWidth != config.Layout().RowWidth {
			err = fmt.Errorf("row_width is %d, but its settings give %d", l.RowWidth, config.Layout().RowWidth)
		}
		if err != nil {
			return config, incompatible.Errorf("table of server %d: %w", l.Server, err)
		}
	}
	return config.WithDefaults(), nil
}

func (s *Stored) addChain(chain []*tableformat.Layer) error {
	config, err := configOf(chain)
	if err != nil {
		return err
	}
	newest, lacksBase := chain[len(chain)-1], ExportKind(chain[0].Export) == DeltaExport
	if s.Sparse == nil {
		s.Sparse, s.Export, s.LacksBase = &config, ExportKind(newest.Export), lacksBase
	}
	if s.Export == BaseExport && len(chain) > 1 {
		s.Export = DeltaExport // one server can write a base where the others write deltas
	}
	isSameKind := (newest.Export == "") == (s.Export == "") && lacksBase == s.LacksBase
	if config.describeShape() != s.describeShape() || newest.RowWidth != s.Sparse.Layout().RowWidth || !isSameKind {
		return incompatible.Errorf("servers 0 and %d saved different tables: a %s and a %s", newest.Server, s.describeShape(), config.describeShape())
	}
	s.chains, s.Rows, s.Deltas = append(s.chains, chain), s.Rows+newest.Rows, max(s.Deltas, len(chain)-1)
	return nil
}

func (s *Stored) describeShape() string {
	if s.Dense != nil {
		return s.Dense.describeShape()
	}
	return s.Sparse.describeShape()
}

// String describes the table in one line.
func (s *Stored) String() string {
	line := s.describeShape()
	if s.Export != "" {
		line = fmt.Sprintf("%s export of a %s", s.Export, line)
	}
	if s.Sparse != nil {
		line += ", " + english.Plural(int(s.Rows), "row", "")
	}
	if s.LacksBase {
		line += " without its base"
	}
	line += ", " + english.Plural(s.Servers, "server", "")
	if s.Deltas > 0 {
		line += ", " + english.Plural(s.Deltas, "delta", "")
	}
	return line
}

var errNotSparse = errors.New("a dense table has no keys")

// Scan calls fn with every whole row of a sparse table, in the order of the keys' hashes,
// until fn returns an error. It holds a 64th of one server's rows at a time.
// The row is valid only during the call.
func (s *Stored) Scan(ctx context.Context, fn func(key uint64, row []float32) error) error {
	if s.Sparse == nil {
		return errNotSparse
	}
	for _, chain := range s.chains {
		if err := tableformat.ScanSegments(ctx, chain, 0, rowstore.Shards, fn); err != nil {
			return err
		}
	}
	return nil
}

// Lookup returns one whole row of a sparse table, or nil if there is none. It
// reads a 64th of one server's rows.
func (s *Stored) Lookup(ctx context.Context, key uint64) ([]float32, error) {
	if s.Sparse == nil {
		return nil, errNotSparse
	}
	var found []float32
	server, segment := rowstore.Locate(rowrule.Mix(key), len(s.chains))
	err := tableformat.ScanSegments(ctx, s.chains[server], segment, segment+1, func(k uint64, row []float32) error {
		if k == key {
			found = slices.Clone(row)
		}
		return nil
	})
	return found, err
}

// ReadArray fills values from one of a dense table's Arrays, from element start on.
func (s *Stored) ReadArray(ctx context.Context, name string, start int, values []float32) error {
	if s.Dense == nil {
		return errors.New("a sparse table has no arrays")
	}
	arrays := s.Dense.Arrays()
	if err := checkOneOf("array", name, arrays...); err != nil {
		return err
	}
	if start < 0 || len(values) > s.Dense.Size-start {
		return fmt.Errorf("cannot read %d elements from %d on in a table of %d", len(values), start, s.Dense.Size)
	}
	for _, p := range s.pieces {
		from, to := max(start, p.start), min(start+len(values), p.end)
		if from >= to {
			continue
		}
		offset := slices.Index(arrays, name)*(p.end-p.start) + from - p.start
		r := checkpoint.Range{Offset: 4 * int64(offset), Data: mem.Bytes(values[from-start : to-start])}
		if err := p.state.Read(ctx, r); err != nil {
			return fmt.Errorf("read array %s: %w", name, err)
		}
	}
	return nil
}

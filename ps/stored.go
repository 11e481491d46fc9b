package ps

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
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

	chains [][]*layer   // of a sparse table, by server
	pieces []densePiece // of a dense table, by server
}

// A densePiece is one server's share of a dense table.
type densePiece struct {
	denseMeta
	start, end int
	state      *checkpoint.StoredFile
}

// TableNames returns the parts of c that are tables.
func TableNames(c *checkpoint.Checkpoint) []string {
	return slices.DeleteFunc(c.Parts(), func(name string) bool {
		kind := c.Source(name).Shares[0].Kind
		return kind != DenseKind && kind != SparseKind
	})
}

// OpenStored describes a stored table without reading its files. It returns
// checkpoint.ErrIncompatible if src is not a whole table.
func OpenStored(src *checkpoint.Source) (*Stored, error) {
	shares, err := byServer(src.Shares)
	if err != nil {
		return nil, err
	}
	s := &Stored{Servers: len(shares)}
	for _, share := range shares {
		if share.Kind == DenseKind {
			err = s.addDense(share)
		} else {
			err = s.addSparse(share)
		}
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

// byServer sorts shares by server, and checks that each server saved exactly one.
func byServer(shares []*checkpoint.Share) ([]*checkpoint.Share, error) {
	sorted := make([]*checkpoint.Share, len(shares))
	for _, share := range shares {
		if share.Kind != DenseKind && share.Kind != SparseKind {
			return nil, incompatible.Errorf("stored as %q, not as a table", share.Kind)
		}
		h, err := decodeMeta(share, nil)
		switch {
		case err != nil:
			return nil, err
		case share.Kind != shares[0].Kind:
			return nil, incompatible.Errorf("rank %d saved a %s and rank %d a %s", shares[0].Rank, shares[0].Kind, share.Rank, share.Kind)
		case h.Servers != len(shares):
			return nil, incompatible.Errorf("rank %d was one of %d servers, but %d saved the table", share.Rank, h.Servers, len(shares))
		case sorted[h.Server] != nil:
			return nil, incompatible.Errorf("ranks %d and %d both saved as server %d", sorted[h.Server].Rank, share.Rank, h.Server)
		}
		sorted[h.Server] = share
	}
	return sorted, nil
}

func (s *Stored) addDense(share *checkpoint.Share) error {
	var p densePiece
	_, err := decodeMeta(share, &p.denseMeta)
	if err != nil {
		return err
	}
	p.Config = p.Config.withDefaults()
	if err := p.Config.Validate(); err != nil {
		return incompatible.Errorf("table of rank %d: %w", share.Rank, err)
	}
	if s.Dense == nil {
		s.Dense, s.Rows = new(p.Config), int64(p.Config.Size)
	}
	if p.Config.describeShape() != s.describeShape() {
		return incompatible.Errorf("server 0 saved a %s and server %d a %s", s.describeShape(), p.Server, p.Config.describeShape())
	}
	p.start, p.end = DenseRange(p.Config.Size, p.Place)
	p.state, err = sizedFile(share, stateFile, int64((p.end-p.start)*len(p.Config.Arrays())), floatBytes)
	s.pieces = append(s.pieces, p)
	return err
}

func (s *Stored) addSparse(share *checkpoint.Share) error {
	chain, err := openChain(share)
	if err != nil {
		return err
	}
	newest := chain[len(chain)-1]
	if s.Sparse == nil {
		s.Sparse, s.Export, s.LacksBase = new(newest.Config.WithDefaults()), newest.Export, chain[0].Export == DeltaExport
	}
	if s.Export == BaseExport && len(chain) > 1 {
		s.Export = DeltaExport // one server can write a base where the others write deltas
	}
	isSameKind := (newest.Export == "") == (s.Export == "") && (chain[0].Export == DeltaExport) == s.LacksBase
	if newest.Config.describeShape() != s.describeShape() || newest.RowWidth != s.Sparse.Layout().RowWidth || !isSameKind {
		return incompatible.Errorf("servers 0 and %d saved different tables: a %s and a %s", newest.Server, s.describeShape(), newest.Config.describeShape())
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

// Scan calls fn with every whole row of a sparse table, in CompareKeys order,
// until fn returns an error. It holds a 64th of one server's rows at a time.
// The row is valid only during the call.
func (s *Stored) Scan(ctx context.Context, fn func(key uint64, row []float32) error) error {
	if s.Sparse == nil {
		return errNotSparse
	}
	for _, chain := range s.chains {
		if err := scanSegments(ctx, chain, 0, rowstore.Shards, fn); err != nil {
			return err
		}
	}
	return nil
}

func scanSegments(ctx context.Context, chain []*layer, from, to int, fn func(uint64, []float32) error) error {
	readers := make([]*segmentReader, len(chain))
	for i, l := range chain {
		readers[i] = l.newSegmentReader(from, to)
		defer readers[i].close()
	}
	merge := newLayerMerger(chain[0].RowWidth)
	for range to - from {
		for _, r := range readers {
			if err := r.readSegment(ctx, merge.delete, merge.add); err != nil {
				return err
			}
		}
		if err := merge.drain(fn); err != nil {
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
	err := scanSegments(ctx, s.chains[server], segment, segment+1, func(k uint64, row []float32) error {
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
		r := checkpoint.Range{Offset: int64(offset) * floatBytes, Data: mem.Bytes(values[from-start : to-start])}
		if err := p.state.Read(ctx, r); err != nil {
			return fmt.Errorf("read array %s: %w", name, err)
		}
	}
	return nil
}

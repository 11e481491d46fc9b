// Package tableformat reads and writes the files of the tables in a checkpoint, as
// docs/reference/format.md specifies them. It passes a table's settings on as JSON, and
// leaves their meaning to package ps.
package tableformat

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// The kinds of checkpoint part that tables are stored as.
const (
	DenseKind  = "dense-table"
	SparseKind = "sparse-table"
)

const (
	formatVersion = 1

	stateFile   = "state"
	deletedFile = "deleted"

	floatBytes = 4
	keyBytes   = 8

	// WaitingFilePrefix starts the names of the files that hold the counts for admission.
	WaitingFilePrefix = "waiting-"
	// MaxServers is the most servers that can share a table.
	MaxServers = 1 << 16
)

// IsTable reports whether a part is stored as a table.
func IsTable(src *checkpoint.Source) bool {
	return src.Shares[0].Kind == DenseKind || src.Shares[0].Kind == SparseKind
}

// TableNames returns the parts of c that are tables.
func TableNames(c *checkpoint.Checkpoint) []string {
	return slices.DeleteFunc(c.Parts(), func(name string) bool { return !IsTable(c.Source(name)) })
}

func rowsFile(i int) string { return fmt.Sprintf("rows-%02d", i) }

// A Place has the fields of ps.Place.
type Place struct {
	Server  int `json:"server"`
	Servers int `json:"servers"`
}

// Validate checks that the server is one of the servers.
func (p Place) Validate() error {
	if p.Servers < 1 || p.Servers > MaxServers {
		return fmt.Errorf("%d servers: a table has 1 to %d", p.Servers, MaxServers)
	}
	if p.Server < 0 || p.Server >= p.Servers {
		return fmt.Errorf("server %d is not between 0 and %d", p.Server, p.Servers-1)
	}
	return nil
}

// A header starts the Meta of every share.
type header struct {
	Version int `json:"version"`
	Place
}

// SparseMeta describes a full snapshot or a delta of one server's rows.
type SparseMeta struct {
	header
	Config   json.RawMessage `json:"config"`
	RowWidth int             `json:"row_width"`
	Rows     int64           `json:"rows"` // once a delta is applied
	Dates
	Export  string  `json:"export,omitempty"`
	ID      string  `json:"id,omitempty"`
	Parent  string  `json:"parent,omitempty"` // the ID that a delta builds on
	Files   int     `json:"files"`            // that share the segments equally
	Records []int64 `json:"records"`          // in each segment
	Deleted []int64 `json:"deleted,omitempty"`
	// Waiting is the SparseMeta of the counts for admission.
	Waiting json.RawMessage `json:"waiting,omitempty"`
	// Weights counts the floats of a row before its optimizer state, or is 0 if that is not known.
	Weights int `json:"-"`
}

// Stride is the number of floats in a key and its row.
func (m *SparseMeta) Stride() int { return rowstore.KeyWidth + m.RowWidth }

// RecordBytes is the size of a key and its row.
func (m *SparseMeta) RecordBytes() int64 { return int64(m.Stride()) * floatBytes }

// segmentsOf returns the range of segments in a file of rows.
func (m *SparseMeta) segmentsOf(file int) (from, to int) {
	each := rowstore.Shards / m.Files
	return file * each, (file + 1) * each
}

// Sum adds up the counts of segments.
func Sum(counts []int64) (total int64) {
	for _, count := range counts {
		total += count
	}
	return total
}

// decodeMeta decodes a share's Meta into its header, and then into meta unless that is nil.
func decodeMeta(share *checkpoint.Share, encoded []byte, meta any) (header, error) {
	var h header
	err := json.Unmarshal(encoded, &h)
	if err == nil && h.Version != formatVersion {
		return h, incompatible.Errorf("the table has format %d, and this program reads format %d", h.Version, formatVersion)
	}
	if err == nil && meta != nil {
		err = json.Unmarshal(encoded, meta)
	}
	if err := cmp.Or(err, h.Validate()); err != nil {
		return h, incompatible.Errorf("table of rank %d: %w", share.Rank, err)
	}
	return h, nil
}

// byServer sorts shares by server, and checks that each server saved exactly one.
func byServer(shares []*checkpoint.Share) ([]*checkpoint.Share, error) {
	sorted := make([]*checkpoint.Share, len(shares))
	for _, share := range shares {
		if share.Kind != DenseKind && share.Kind != SparseKind {
			return nil, incompatible.Errorf("stored as %q, not as a table", share.Kind)
		}
		h, err := decodeMeta(share, share.Meta, nil)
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

// sizedFile returns a share's file, which must hold count items of this size.
// A file of no items may be absent.
func sizedFile(share *checkpoint.Share, name string, count, itemBytes int64) (*checkpoint.StoredFile, error) {
	var file *checkpoint.StoredFile
	var size int64
	if i := slices.IndexFunc(share.Files, func(f *checkpoint.StoredFile) bool { return f.Name() == name }); i >= 0 {
		file, size = share.Files[i], share.Files[i].Size()
	}
	if size/itemBytes != count || size%itemBytes != 0 {
		return nil, incompatible.Errorf("file %s of rank %d has %d bytes, want %d items of %d", name, share.Rank, size, count, itemBytes)
	}
	return file, nil
}

func (m *SparseMeta) check() error {
	const maxRowWidth = 1 << 24 // far above that of any settings, and too small to overflow a size
	if m.RowWidth < 1 || m.RowWidth > maxRowWidth {
		return fmt.Errorf("row_width is %d", m.RowWidth)
	}
	if m.Files < 1 || rowstore.Shards%m.Files != 0 {
		return fmt.Errorf("%d files cannot share %d segments", m.Files, rowstore.Shards)
	}
	for _, counts := range [][]int64{m.Records, m.Deleted} {
		if len(counts) != rowstore.Shards || slices.Min(counts) < 0 || slices.Max(counts) > 1<<40 {
			return fmt.Errorf("want a count for each of %d segments, got %v", rowstore.Shards, counts)
		}
	}
	if m.Parent == "" && Sum(m.Deleted) > 0 {
		return errors.New("a full snapshot lists deleted keys")
	}
	return nil
}

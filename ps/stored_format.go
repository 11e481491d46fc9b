package ps

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// The kinds of checkpoint part that tables are stored as.
const (
	DenseKind  = "dense-table"
	SparseKind = "sparse-table"
)

// docs/reference/format.md specifies the format.
const (
	formatVersion = 1

	stateFile   = "state"
	deletedFile = "deleted"

	floatBytes = 4
	keyBytes   = 8
)

func rowsFile(i int) string { return fmt.Sprintf("rows-%02d", i) }

// A header starts the Meta of every share.
type header struct {
	Version int `json:"version"`
	Place
}

type denseMeta struct {
	header
	Config DenseConfig `json:"config"`
	denseScalars
}

type sparseMeta struct {
	header
	Config   SparseConfig `json:"config"`
	RowWidth int          `json:"row_width"`
	Rows     int64        `json:"rows"` // once a delta is applied
	Day      *int         `json:"day,omitempty"`
	EndedDay *int         `json:"ended_day,omitempty"`
	Export   ExportKind   `json:"export,omitempty"`
	ID       string       `json:"id,omitempty"`
	Parent   string       `json:"parent,omitempty"` // the ID that a delta builds on
	Files    int          `json:"files"`            // that share the segments equally
	Records  []int64      `json:"records"`          // in each segment
	Deleted  []int64      `json:"deleted,omitempty"`
	// Waiting is the sparseMeta of the counts for admission.
	Waiting json.RawMessage `json:"waiting,omitempty"`
}

func (m *sparseMeta) stride() int        { return rowstore.KeyWidth + m.RowWidth }
func (m *sparseMeta) recordBytes() int64 { return int64(m.stride()) * floatBytes }

// segmentsOf returns the range of segments in a file of rows.
func (m *sparseMeta) segmentsOf(file int) (from, to int) {
	each := rowstore.Shards / m.Files
	return file * each, (file + 1) * each
}

func sum(counts []int64) (total int64) {
	for _, count := range counts {
		total += count
	}
	return total
}

// decodeMeta decodes a share's Meta into its header, and then into meta unless
// that is nil.
func decodeMeta(share *checkpoint.Share, meta any) (header, error) {
	return decodeMetaFrom(share, share.Meta, meta)
}

func decodeMetaFrom(share *checkpoint.Share, encoded []byte, meta any) (header, error) {
	var h header
	err := json.Unmarshal(encoded, &h)
	if err == nil && h.Version != formatVersion {
		return h, incompatible.Errorf("the table has format %d, and this program reads format %d", h.Version, formatVersion)
	}
	if err == nil && meta != nil {
		err = json.Unmarshal(encoded, meta)
	}
	if err := cmp.Or(err, h.validate()); err != nil {
		return h, incompatible.Errorf("table of rank %d: %w", share.Rank, err)
	}
	return h, nil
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

func (m *sparseMeta) check() error {
	if err := cmp.Or(m.Config.Validate(), checkOneOf("export", m.Export, "", BaseExport, DeltaExport)); err != nil {
		return err
	}
	if want := m.Config.Layout().RowWidth; m.RowWidth != want {
		return fmt.Errorf("row_width is %d, but its settings give %d", m.RowWidth, want)
	}
	if m.Files < 1 || rowstore.Shards%m.Files != 0 {
		return fmt.Errorf("%d files cannot share %d segments", m.Files, rowstore.Shards)
	}
	for _, counts := range [][]int64{m.Records, m.Deleted} {
		if len(counts) != rowstore.Shards || slices.Min(counts) < 0 || slices.Max(counts) > 1<<40 {
			return fmt.Errorf("want a count for each of %d segments, got %v", rowstore.Shards, counts)
		}
	}
	if m.Parent == "" && sum(m.Deleted) > 0 {
		return errors.New("a full snapshot lists deleted keys")
	}
	return nil
}

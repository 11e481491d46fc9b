package weights

import (
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
)

// TableKeyPrefix and a table's name are the key under which an export describes that table.
const TableKeyPrefix = "ckpt.table."

// A TableDescription is all that an exported table has beside its arrays.
type TableDescription struct {
	Dense   *ps.DenseConfig      `json:"dense,omitempty"`
	Scalars *tableformat.Scalars `json:"scalars,omitempty"`
	Sparse  *ps.SparseConfig     `json:"sparse,omitempty"`
	tableformat.Dates
}

// MetadataByFile is the metadata of the files that go into one, by their names.
type MetadataByFile map[string]map[string]string

// Merge loses nothing: a key on which files disagree becomes FILE/KEY for each of them.
// DCP's keys are left out, since they describe slices that have been joined.
func (m MetadataByFile) Merge() map[string]string {
	seen, isDisputed := map[string]string{}, map[string]bool{}
	for _, metadata := range m {
		for key, value := range metadata {
			if other, isKnown := seen[key]; isKnown && other != value {
				isDisputed[key] = true
			}
			seen[key] = value
		}
	}
	merged := map[string]string{}
	for file, metadata := range m {
		for key, value := range metadata {
			switch {
			case key == DcpOffsetsKey || key == DcpVersionKey:
			case isDisputed[key]:
				merged[file+"/"+key] = value
			default:
				merged[key] = value
			}
		}
	}
	return merged
}

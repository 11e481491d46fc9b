package format

import (
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"reflect"
	"slices"

	"github.com/ckpt/ckpt/internal/shards"
)

// In format 2 a share may keep what is long in a detail file, which only those read who
// want that share's data. The manifest then lists the share's files abridged.

// No escaped name holds '%' before a lower-case letter, so this collides with none.
const detailName = "%detail.json"

// A Detail is the contents of a detail file.
type Detail struct {
	// Files are the share's, with their checksums and pieces.
	Files []File `json:"files"`
	// Value belongs to the share's Kind, as Meta does.
	Value json.RawMessage `json:"value,omitempty"`
}

// PlanDetail starts the record of a share's detail file.
func PlanDetail(share *Share, worldSize int) *File {
	return &File{Name: "detail", Path: path.Join(StoredPath(share.Part, share.Rank, worldSize, ""), detailName), ChunkSize: MaxChunkSize}
}

// Encode refuses a Detail that is too large to be read again.
func (d Detail) Encode() ([]byte, error) {
	data, err := json.Marshal(d)
	if err == nil {
		err = footprintOf(data).check("one rank's list of files")
	}
	return data, Unfit(err)
}

// DecodeDetail parses the detail file of one of m's shares, and checks that it belongs to it.
func (m *Manifest) DecodeDetail(share *Share, data []byte) (Detail, error) {
	var d Detail
	err := footprintOf(data).check("it")
	if err == nil {
		err = json.Unmarshal(data, &d)
	}
	if err == nil {
		err = m.checkDetail(share, d)
	}
	if err != nil {
		return Detail{}, Corruptf("%s: %v", path.Join(CheckpointDir(m.Number), share.Detail.Path), err)
	}
	return d, nil
}

func (m *Manifest) checkDetail(share *Share, d Detail) error {
	isSame := func(a, b File) bool { return reflect.DeepEqual(a.abridge(), b.abridge()) }
	if slices.ContainsFunc(d.Files, File.IsAbridged) || !slices.EqualFunc(d.Files, share.Files, isSame) {
		return errors.New("it lists other files than the manifest")
	}
	for _, file := range d.Files {
		if err := file.validateChunks(); err != nil {
			return fmt.Errorf("file %q: %w", file.Name, err)
		}
	}
	return nil
}

// IsAbridged reports whether f's checksums and pieces are only in its share's detail file.
func (f File) IsAbridged() bool { return f.Fingerprint != nil }

func (f File) abridge() File {
	f.Fingerprint, f.Checksums = f.ContentFingerprint(), nil
	if f.Packed != nil {
		f.Packed = &Packing{Digest: Digest{Size: f.Packed.Size}, Sources: f.Packed.Sources}
	}
	return f
}

// ContentFingerprint is the same for files that were written with the same bytes.
func (f File) ContentFingerprint() []byte {
	if f.IsAbridged() {
		return f.Fingerprint
	}
	sum := ChecksumOf(f.Content().Checksums)
	return sum[:]
}

// Abridge returns a receipt as rank 0 needs it: without what its detail files hold, and with
// long lists of blocks summarized, unless withBlocks.
func (m *Manifest) Abridge(withBlocks bool) *Manifest {
	abridged := *m
	abridged.Shares = slices.Clone(m.Shares)
	blocks := 0
	for _, share := range m.Shares {
		blocks += len(share.Blocks)
	}
	for i := range abridged.Shares {
		share := &abridged.Shares[i]
		if !withBlocks && share.Blocks != nil && shards.AreMany(blocks, m.WorldSize) {
			share.Summary, _ = summarize(share.Blocks)
			share.Blocks = nil
		}
		if share.Detail != nil {
			share.Files = slices.Clone(share.Files)
			for j, file := range share.Files {
				share.Files[j] = file.abridge()
			}
		}
	}
	return &abridged
}

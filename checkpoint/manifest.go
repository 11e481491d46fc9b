package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	formatVersion = 1
	tombstone     = `{"aborted":true}`

	maxManifestBytes  = 256 << 20
	maxManifestValues = 8 << 20
	maxWorldSize      = 1 << 20
	minChunkSize      = mem.PageSize
	maxChunkSize      = mem.BlockSize
	checksumSize      = 16
)

// A manifest is the commit record of a checkpoint.
type manifest struct {
	Version   int                `json:"version"`
	Number    int64              `json:"number"`
	UUID      string             `json:"uuid"`
	Writer    string             `json:"writer"`
	Time      time.Time          `json:"time"`
	Status    trainstatus.Status `json:"status"`
	WorldSize int                `json:"world_size"`
	// Ancestors are the checkpoints that shares refer to. All references are by
	// UUID, so only this list changes when a copy is numbered anew.
	Ancestors []ancestor    `json:"ancestors,omitempty"`
	Shares    []shareRecord `json:"shares"`
}

type ancestor struct {
	Number int64  `json:"number"`
	UUID   string `json:"uuid"`
}

type shareRecord struct {
	Part   string          `json:"part"`
	Rank   int             `json:"rank"`
	Kind   string          `json:"kind"`
	Meta   json.RawMessage `json:"meta,omitempty"`
	Base   string          `json:"base,omitempty"` // of a delta
	Shared string          `json:"shared,omitempty"`
	Files  []fileRecord    `json:"files"`
}

// A fileRecord describes a stored object. Unless it is packed, that is the file.
type fileRecord struct {
	Name      escapedName `json:"name"`
	Path      string      `json:"path"`
	ChunkSize int64       `json:"chunk_size"`
	digest
	Packed *packing `json:"packed,omitempty"`
}

// A digest is the length of some bytes and the XXH3-128 of each chunk of them.
type digest struct {
	Size      int64  `json:"size"`
	Checksums []byte `json:"checksums"`
}

func (d digest) checksum(chunk int64) [checksumSize]byte {
	return [checksumSize]byte(d.Checksums[chunk*checksumSize:])
}

func checksumOf(data []byte) [checksumSize]byte { return xxh3.Hash128(data).Bytes() }

// A packing rebuilds a file from pieces that may be compressed or stored elsewhere.
type packing struct {
	digest
	Sources []objectRef `json:"sources,omitempty"`
	Pieces  []piece     `json:"pieces"`
}

// An objectRef names a stored object of some checkpoint.
type objectRef struct {
	UUID string `json:"uuid"`
	Path string `json:"path"`
}

// A piece holds one chunk, compressed if it is shorter than the chunk.
type piece struct {
	source         int // 0 for the file's own object, else 1 + an index into Sources
	offset, length int64
}

func (p piece) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%d %d %d", p.source, p.offset, p.length), nil
}

func (p *piece) UnmarshalText(text []byte) error {
	_, err := fmt.Sscanf(string(text), "%d %d %d", &p.source, &p.offset, &p.length)
	return err
}

// An escapedName is a file name that survives JSON whatever its bytes.
type escapedName string

func (n escapedName) MarshalText() ([]byte, error) { return []byte(escapeName(string(n))), nil }

func (n *escapedName) UnmarshalText(text []byte) error {
	name, err := url.PathUnescape(string(text))
	*n = escapedName(name)
	return err
}

// content describes the file as it was written.
func (f *fileRecord) content() digest {
	if f.Packed != nil {
		return f.Packed.digest
	}
	return f.digest
}

func (f *fileRecord) chunkLength(chunk int64) int64 {
	return min(f.ChunkSize, f.content().Size-chunk*f.ChunkSize)
}

// locate returns where a chunk is stored, given the UUID of the file's checkpoint.
func (f *fileRecord) locate(own string, chunk int64) (objectRef, piece) {
	object := objectRef{own, f.Path}
	if f.Packed == nil {
		return object, piece{0, chunk * f.ChunkSize, f.chunkLength(chunk)}
	}
	p := f.Packed.Pieces[chunk]
	if p.source > 0 {
		object = f.Packed.Sources[p.source-1]
	}
	return object, p
}

func (m *manifest) files() []*fileRecord {
	var files []*fileRecord
	for _, share := range m.Shares {
		for i := range share.Files {
			files = append(files, &share.Files[i])
		}
	}
	return files
}

// numberOf returns the number of m or of one of its ancestors, or 0.
func (m *manifest) numberOf(id string) int64 {
	if id == m.UUID {
		return m.Number
	}
	if i := slices.IndexFunc(m.Ancestors, func(a ancestor) bool { return a.UUID == id }); i >= 0 {
		return m.Ancestors[i].Number
	}
	return 0
}

// Every format version starts a manifest with this line, which covers the rest
// byte for byte. So damage can be told from a newer format.
func checksumLine(rest []byte) []byte {
	return fmt.Appendf(nil, "{\n  \"checksum\": \"%x\",", checksumOf(rest))
}

// encode refuses whatever decodeManifest would, so nothing unloadable is committed.
func (m *manifest) encode() ([]byte, error) {
	body, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return nil, fmt.Errorf("encode manifest: %w", err)
	}
	rest := append(body[1:], '\n')
	data := append(checksumLine(rest), rest...)
	if err := errors.Join(checkManifestSize(data), m.validate()); err != nil {
		return nil, fmt.Errorf("encode manifest: %w", err)
	}
	return data, nil
}

func checkManifestSize(data []byte) error {
	if len(data) > maxManifestBytes || bytes.Count(data, []byte(",")) > maxManifestValues {
		return fmt.Errorf("it exceeds the limit of %d MiB or %d values", maxManifestBytes>>20, maxManifestValues)
	}
	return nil
}

func decodeManifest(number int64, data []byte) (*manifest, error) {
	name := path.Join(checkpointDir(number), manifestFile)
	if err := checkManifestSize(data); err != nil {
		return nil, corruptf("%s: %v", name, err)
	}
	lineLength := len(checksumLine(nil))
	if len(data) < lineLength || !bytes.Equal(data[:lineLength], checksumLine(data[lineLength:])) {
		return nil, corruptf("%s: checksum mismatch", name)
	}
	m := new(manifest)
	err := json.Unmarshal(data, m)
	if header := (struct{ Version int }{m.Version}); err != nil || m.Version != formatVersion {
		if json.Unmarshal(data, &header) == nil && header.Version > formatVersion {
			return nil, incompatiblef("%s has format %d, and this program reads up to %d; upgrade it", name, header.Version, formatVersion)
		}
	}
	if err == nil {
		err = m.validate()
	}
	if err == nil && m.Number != number {
		err = fmt.Errorf("it belongs to checkpoint %d", m.Number)
	}
	if err != nil {
		return nil, corruptf("%s: %v", name, err)
	}
	return m, nil
}

func (m *manifest) validate() error {
	switch {
	case m.Version != formatVersion:
		return fmt.Errorf("invalid format version %d", m.Version)
	case uuid.Validate(m.UUID) != nil:
		return errors.New("invalid UUID")
	case m.WorldSize < 1 || m.WorldSize > maxWorldSize:
		return fmt.Errorf("invalid world size %d", m.WorldSize)
	}
	ancestors := map[string]bool{}
	for _, a := range m.Ancestors {
		if a.Number < 1 || a.Number >= m.Number || a.UUID == m.UUID || uuid.Validate(a.UUID) != nil {
			return fmt.Errorf("invalid ancestor %d", a.Number)
		}
		ancestors[a.UUID] = true
	}
	seen := map[string]bool{}
	for _, share := range m.Shares {
		key := path.Join(share.Part, rankDir(share.Rank))
		if !isPartName(share.Part) || share.Rank < 0 || share.Rank >= m.WorldSize || seen[key] {
			return fmt.Errorf("invalid or repeated part %q of rank %d", share.Part, share.Rank)
		}
		seen[key] = true
		if share.Base != "" && !ancestors[share.Base] {
			return fmt.Errorf("the base of part %q is not an ancestor", share.Part)
		}
		names := make([]string, len(share.Files))
		for i, file := range share.Files {
			names[i] = string(file.Name)
			if err := file.validate(ancestors); err != nil {
				return fmt.Errorf("file %q: %w", file.Name, err)
			}
		}
		if err := checkFileNames(names); err != nil {
			return err
		}
	}
	return nil
}

func isBelowRoot(name string) bool { return name != "." && fs.CheckName(name) == nil }

// checkFileNames refuses names that could not all be made in one folder.
func checkFileNames(names []string) error {
	files := make(map[string]bool, len(names))
	for _, name := range names {
		if !isBelowRoot(name) || len(name) > 4096 {
			return fmt.Errorf("file name %.200q is not a clean relative path of up to 4096 bytes", name)
		}
		if files[name] {
			return fmt.Errorf("file name %q is used twice", name)
		}
		files[name] = true
	}
	for _, name := range names {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if files[dir] {
				return fmt.Errorf("%q is both a file and a folder", dir)
			}
		}
	}
	return nil
}

func (f *fileRecord) validate(ancestors map[string]bool) error {
	if !isBelowRoot(f.Path) || path.Dir(f.Path) == "." {
		return errors.New("its path leaves the checkpoint's parts")
	}
	if f.ChunkSize < minChunkSize || f.ChunkSize > maxChunkSize {
		return fmt.Errorf("invalid chunk size %d", f.ChunkSize)
	}
	for _, d := range []digest{f.digest, f.content()} {
		if d.Size < 0 || d.Size > maxNumber || int64(len(d.Checksums)) != (d.Size+f.ChunkSize-1)/f.ChunkSize*checksumSize {
			return errors.New("its size and checksums disagree")
		}
	}
	if f.Packed == nil {
		return nil
	}
	for _, source := range f.Packed.Sources {
		if !ancestors[source.UUID] || !isBelowRoot(source.Path) {
			return errors.New("a source is not a file of an ancestor")
		}
	}
	if len(f.Packed.Pieces) != len(f.Packed.Checksums)/checksumSize {
		return errors.New("its pieces and checksums disagree")
	}
	for i, p := range f.Packed.Pieces {
		if p.source < 0 || p.source > len(f.Packed.Sources) || p.offset < 0 || p.offset > maxNumber ||
			p.length < 1 || p.length > f.chunkLength(int64(i)) {
			return fmt.Errorf("invalid piece %d", i)
		}
	}
	return nil
}

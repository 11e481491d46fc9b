package format

import (
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/internal/mem"
)

const (
	minChunkSize = mem.PageSize
	// MaxChunkSize is the longest chunk that a file may have.
	MaxChunkSize = mem.BlockSize
	checksumSize = 16
)

// A File describes a stored object. Unless it is packed, that is the file itself.
type File struct {
	Name      EscapedName `json:"name"`
	Path      string      `json:"path"`
	ChunkSize int64       `json:"chunk_size"`
	Digest
	Packed *Packing `json:"packed,omitempty"`
	// Fingerprint is set in place of checksums and pieces that are in a detail file.
	Fingerprint []byte `json:"fingerprint,omitempty"`
}

// A Checksum is an XXH3-128 hash.
type Checksum = [checksumSize]byte

// ChecksumOf hashes data.
func ChecksumOf(data []byte) Checksum { return xxh3.Hash128(data).Bytes() }

// A Digest is the length of some bytes and the checksum of each chunk of them.
type Digest struct {
	Size      int64  `json:"size"`
	Checksums []byte `json:"checksums"`
}

// Chunks returns the number of chunks.
func (d Digest) Chunks() int64 { return int64(len(d.Checksums) / checksumSize) }

// Checksum returns that of one chunk.
func (d Digest) Checksum(chunk int64) Checksum { return Checksum(d.Checksums[chunk*checksumSize:]) }

// A Packing rebuilds a file from pieces that may be compressed or stored elsewhere.
type Packing struct {
	Digest
	Sources []Object `json:"sources,omitempty"`
	Pieces  []Piece  `json:"pieces"`
}

// An Object names a stored object of some checkpoint.
type Object struct {
	UUID string `json:"uuid"`
	Path string `json:"path"`
}

// A Piece holds one chunk, compressed if it is shorter than the chunk.
type Piece struct {
	Source         int // 0 for the file's own object, else 1 + an index into Sources
	Offset, Length int64
}

// MarshalText implements [encoding.TextMarshaler].
func (p Piece) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%d %d %d", p.Source, p.Offset, p.Length), nil
}

// Content describes the file as it was written.
func (f *File) Content() Digest {
	if f.Packed != nil {
		return f.Packed.Digest
	}
	return f.Digest
}

// Sources returns the objects of ancestors that hold some of the file's chunks.
func (f *File) Sources() []Object {
	if f.Packed == nil {
		return nil
	}
	return f.Packed.Sources
}

// ChunkLength returns a chunk's length before compression.
func (f *File) ChunkLength(chunk int64) int64 {
	return min(f.ChunkSize, f.Content().Size-chunk*f.ChunkSize)
}

// Locate returns where a chunk is stored, given the UUID of the file's checkpoint.
func (f *File) Locate(own string, chunk int64) (Object, Piece) {
	object := Object{own, f.Path}
	if f.Packed == nil {
		return object, Piece{0, chunk * f.ChunkSize, f.ChunkLength(chunk)}
	}
	p := f.Packed.Pieces[chunk]
	if p.Source > 0 {
		object = f.Packed.Sources[p.Source-1]
	}
	return object, p
}

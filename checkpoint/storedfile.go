package checkpoint

import (
	"context"
	"io"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
)

// A StoredFile is a file of a checkpoint. Every byte it returns has been verified.
// It is safe for concurrent use.
type StoredFile struct{ file *chunk.File }

// Name returns the name that the file had in its Snapshot.
func (f *StoredFile) Name() string { return f.file.Name() }

// Size returns the file's length as it was written.
func (f *StoredFile) Size() int64 { return f.file.Size() }

// A Range is a part of a file and the memory to read it into.
type Range struct {
	Offset int64
	Data   []byte
}

// Read fills the ranges in parallel, fetching only the chunks that they touch, each
// once. After an error their contents are unspecified.
func (f *StoredFile) Read(ctx context.Context, ranges ...Range) error {
	converted := make([]chunk.Range, len(ranges))
	for i, r := range ranges {
		converted[i] = chunk.Range(r)
	}
	return f.file.Read(ctx, converted...)
}

// Open streams length bytes from offset, or the rest if length is negative. It
// reads a few blocks ahead. Any error, a range outside the file included, comes
// from Read.
func (f *StoredFile) Open(ctx context.Context, offset, length int64) io.ReadCloser {
	return f.file.Open(ctx, offset, length)
}

// ReadAll returns the whole file.
func (f *StoredFile) ReadAll(ctx context.Context) ([]byte, error) {
	// Grow as bytes verify, so that a manifest alone cannot demand memory.
	r := f.Open(ctx, 0, -1)
	defer r.Close()
	return io.ReadAll(r)
}

func (s *Share) chunkFiles() []*chunk.File {
	files := make([]*chunk.File, len(s.Files))
	for i, f := range s.Files {
		files[i] = f.file
	}
	return files
}

package chunk

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
)

const testChunkSize = 4096

// A pacedStore delivers its one file in the reads that pace makes of it.
type pacedStore struct {
	fs.FS
	data []byte
	size int64
	pace func(io.Reader) io.Reader
}

func (s pacedStore) Stat(context.Context, string) (fs.Entry, error) {
	return fs.Entry{Size: s.size}, nil
}

func (s pacedStore) Open(_ context.Context, _ string, offset, length int64) (io.ReadCloser, error) {
	return io.NopCloser(s.pace(io.NewSectionReader(bytes.NewReader(s.data), offset, length))), nil
}

// eachPace gives test a file's bytes, and a way to read ranges of it as if stored were on disk.
func eachPace(t *testing.T, test func(t *testing.T, data []byte, read func(stored []byte, ranges ...Range) error)) {
	data := make([]byte, 9*testChunkSize+100)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	record := format.File{Path: "f", ChunkSize: testChunkSize}
	require.NoError(t, Writer{}.Write(io.Discard, io.Discard, &record, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}))
	for name, pace := range map[string]func(io.Reader) io.Reader{
		"at once": func(r io.Reader) io.Reader { return r }, "by halves": iotest.HalfReader,
		"by bytes": iotest.OneByteReader, "with an early EOF": iotest.DataErrReader,
	} {
		t.Run(name, func(t *testing.T) {
			test(t, data, func(stored []byte, ranges ...Range) error {
				home := &Home{Locate: func(string) Folder { return Folder{FS: pacedStore{memfs.NewBucket(), stored, record.Size, pace}} }}
				return NewReader(nil, nil).file(home, &record).Read(t.Context(), ranges...)
			})
		})
	}
}

func TestDamageToAnyChunkOfARunIsFound(t *testing.T) {
	eachPace(t, func(t *testing.T, data []byte, read func([]byte, ...Range) error) {
		whole := Range{Data: make([]byte, len(data))}
		require.NoError(t, read(data, whole))
		require.Equal(t, data, whole.Data)
		for at := 0; at < len(data); at += testChunkSize {
			damaged := slices.Clone(data)
			damaged[at+1]++
			require.ErrorIs(t, read(damaged, whole), format.ErrCorrupt, "byte %d is wrong", at+1)
			require.ErrorIs(t, read(data[:at], whole), format.ErrCorrupt, "cut at %d", at)
		}
	})
}

func TestRunWritesOnlyToItsRanges(t *testing.T) {
	eachPace(t, func(t *testing.T, data []byte, read func([]byte, ...Range) error) {
		// Ranges that are neighbours in the file have a gap in memory, and one chunk is wanted twice.
		const n = testChunkSize
		memory := make([]byte, 9*n)
		require.NoError(t, read(data, Range{0, memory[:2*n]}, Range{2 * n, memory[3*n : 7*n]}, Range{4 * n, memory[8*n:]}))
		require.Equal(t, slices.Concat(data[:2*n], make([]byte, n), data[2*n:6*n], make([]byte, n), data[4*n:5*n]), memory)
	})
}

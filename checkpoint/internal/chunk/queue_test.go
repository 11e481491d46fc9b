package chunk

import (
	"bytes"
	"io"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/wait"
)

// drain returns the lengths of the requests for some spans of the usual length, with a gap after the third.
func drain(t *testing.T, reader *Reader, count int) (lengths []int64) {
	spans := make([]span, count)
	for i := range spans {
		spans[i] = span{offset: int64(i*maxSpanBytes + min(i/3, 1)), length: maxSpanBytes}
	}
	queue := reader.enqueue(spans)
	var taken []span
	for next, _ := queue.next(); next != nil; next, _ = queue.next() {
		require.EqualValues(t, len(next)*maxSpanBytes, next.length(), "a request has no gap")
		taken, lengths = append(taken, next...), append(lengths, next.length())
	}
	require.Equal(t, spans, taken)
	require.Zero(t, reader.queued.Load())
	return lengths
}

func TestRequestsAreLongOnlyWhileMuchIsLeft(t *testing.T) {
	lengths := drain(t, NewReader(nil, nil), 200)
	require.EqualValues(t, maxRequestBytes, slices.Max(lengths))
	require.EqualValues(t, maxSpanBytes, slices.Max(lengths[len(lengths)-parallelRequests:]))
	require.Len(t, drain(t, NewReader(nil, nil), parallelRequests), parallelRequests)
	require.Len(t, drain(t, NewReader(nil, openDirectly), 200), 200, "shared fetches keep their ranges")
}

func TestLongRequestChecksAndNotesEachSpan(t *testing.T) {
	data := make([]byte, 2*maxSpanBytes+100)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	record := Writer{}.Plan("f", "f", 0)
	require.NoError(t, Writer{}.Write(io.Discard, io.Discard, &record, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}))
	var requests, notes atomic.Int64
	store := pacedStore{memfs.NewBucket(), data, record.Size, func(r io.Reader) io.Reader { requests.Add(1); return r }}
	reader := NewReader(nil, nil)
	reader.queued.Store(1 << 40) // as if for other files
	file := reader.file(&Home{Locate: func(string) Folder { return Folder{FS: store} }}, &record)
	ctx := wait.WithProgress(t.Context(), func() { notes.Add(1) })

	whole := Range{Data: make([]byte, len(data))}
	require.NoError(t, file.Read(ctx, whole))
	require.True(t, bytes.Equal(data, whole.Data))
	require.EqualValues(t, 1, requests.Load())
	require.EqualValues(t, 3, notes.Load())

	data[maxSpanBytes+1]++
	require.ErrorIs(t, file.Read(ctx, whole), format.ErrCorrupt)
}

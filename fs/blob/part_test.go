package blob

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/storehint"
	"github.com/ckpt/ckpt/internal/wait"
)

func TestPartsCoverAnyObject(t *testing.T) {
	const gib, tib = 1 << 30, 1 << 40
	for _, c := range []struct{ hint, size int64 }{
		{0, 5 * tib}, {-1, 5 * tib}, {gib, 5 * tib}, {78 * gib, 79 * gib}, {70 * gib, 180 * gib},
		{tib, tib}, {5 * tib, 5 * tib}, {2 * tib, 5 * tib}, {40 * tib, 40 * tib},
	} {
		parts := 0
		for offset := int64(0); offset < c.size; parts++ {
			size := partSize(c.hint, offset)
			if size < usualPartSize || size > maxPartSize || c.hint == c.size && size != partSize(c.hint, 0) {
				require.Failf(t, "bad part size", "%+v: %d bytes at %d", c, size, offset)
			}
			offset += size
		}
		require.LessOrEqual(t, parts, maxParts, "%+v", c)
	}
}

func TestPartMemoryIsBounded(t *testing.T) {
	p, err := newPart(t.Context(), partSize(5<<40, 0), maxPartSize, make(slots, 1), nil)
	require.NoError(t, err)
	defer p.free()
	piece := make([]byte, 1<<20+1)
	for p.size < 2*usualPartSize {
		_, err := p.fill(piece, false)
		require.NoError(t, err)
	}
	require.Equal(t, usualPartSize, len(p.blocks)*len(p.blocks[0]))
}

func TestPartsStayEqualOnR2(t *testing.T) {
	for name, grows := range map[string]bool{"AmazonS3": true, "cloudflare": false} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			w.Header().Set("Server", name)
			_, _ = io.WriteString(w, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
		}))
		defer server.Close()
		client := s3.New(s3.Options{Region: "auto", BaseEndpoint: &server.URL, UsePathStyle: true, Credentials: aws.AnonymousCredentials{}})
		store := &s3Store{s3Target: s3Target{client: client, bucket: aws.String("bucket")}, uploader: newUploader()}
		require.NoError(t, store.put(t.Context(), "f", 0, func(w io.Writer) error {
			_, err := w.Write(make([]byte, usualPartSize+1))
			u := w.(*upload)
			u.written = 2 * growFrom
			least, most := u.nextPartSize()
			require.Equal(t, grows, least > usualPartSize, name)
			require.Equal(t, grows, most > usualPartSize, name)
			return err
		}))
	}
}

func TestPartNotesProgressUntilItIsSentAgain(t *testing.T) {
	notes := 0
	p, err := newPart(wait.WithProgress(t.Context(), func() { notes++ }), 10, 10, make(slots, 1), nil)
	require.NoError(t, err)
	defer p.free()
	_, err = p.fill(make([]byte, 10), false)
	require.NoError(t, err)
	require.NoError(t, peek(io.Discard, p.reader()))
	for _, want := range []int{10, 20, 20} { // for a signature, for the request, and for its retry
		_, err := io.Copy(io.Discard, iotest.OneByteReader(p.reader()))
		require.NoError(t, err)
		require.Equal(t, want, notes)
	}
}

// A collector is a destination in memory.
type collector struct {
	destination
	equalParts bool

	mu     sync.Mutex
	parts  map[int][]byte
	bodies []*io.SectionReader
}

func (c *collector) begin(context.Context) (bool, error) { return c.equalParts, nil }
func (c *collector) complete(context.Context, int) error { return nil }

func (c *collector) putWhole(ctx context.Context, body *io.SectionReader) error {
	return c.putPart(ctx, 1, body)
}

func (c *collector) putPart(_ context.Context, number int, body *io.SectionReader) error {
	peeked, read := bytes.NewBuffer(make([]byte, 0, body.Size()+bytes.MinRead)), make([]byte, body.Size())
	if err := peek(peeked, body); err != nil {
		return err
	}
	for piece := range slices.Chunk(read, 100_003) {
		if _, err := io.ReadFull(body, piece); err != nil {
			return err
		}
	}
	if !bytes.Equal(read, peeked.Bytes()) {
		return storeError{text: "the checksum would be of other bytes"}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.parts[number], c.bodies = read, append(c.bodies, body)
	return nil
}

func TestUploadOfStableAndReusedMemory(t *testing.T) {
	data := make([]byte, stablePartSize+3*usualPartSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	reused := make([]byte, 4<<20)
	for name, c := range map[string]struct {
		stableShare float64
		sizeHint    int64
		equalParts  bool
	}{"stable": {1, 0, false}, "mixed": {0.5, 0, false}, "equal parts": {0.5, 0, true}, "huge": {0.5, 300 << 30, false}} {
		random := rand.New(rand.NewPCG(1, 2))
		to := &collector{equalParts: c.equalParts, parts: map[int][]byte{}}
		ctx := storehint.WithStable(t.Context(), [][]byte{data})
		require.NoError(t, newUploader().putInParts(ctx, to, c.sizeHint, func(w io.Writer) (err error) {
			for rest := data; len(rest) > 0 && err == nil; {
				p := rest[:min(len(rest), 1+random.IntN(len(reused)>>(8*random.IntN(3))))]
				rest = rest[len(p):]
				if random.Float64() >= c.stableShare {
					p = reused[:copy(reused, p)]
				}
				_, err = w.Write(p)
			}
			return err
		}), name)

		rest := data
		for number := 1; number <= len(to.parts); number++ {
			got, isLast := to.parts[number], number == len(to.parts)
			require.True(t, bytes.HasPrefix(rest, got), "%s: part %d", name, number)
			require.True(t, isLast || int64(len(got)) >= partSize(c.sizeHint, 0), "%s: part %d is too small", name, number)
			require.True(t, isLast || !c.equalParts || len(got) == len(to.parts[1]), "%s: part %d differs in size", name, number)
			rest = rest[len(got):]
		}
		require.Empty(t, rest, name)
		if c.stableShare == 1 {
			require.Len(t, to.parts[1], stablePartSize)
		}
		_, err := to.bodies[0].ReadAt(make([]byte, 1), 0)
		require.Error(t, err, "%s: the memory is the caller's again", name)
	}
}

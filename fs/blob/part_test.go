package blob

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/iotest"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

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
	p, err := newPart(t.Context(), partSize(5<<40, 0), make(slots, 1), nil)
	require.NoError(t, err)
	defer p.free()
	piece := make([]byte, 1<<20+1)
	for p.size < 2*usualPartSize {
		_, err := p.fill(piece)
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
		store := &s3Store{s3Target: s3Target{client: client, bucket: aws.String("bucket")}}
		require.NoError(t, store.put(t.Context(), "f", 0, func(w io.Writer) error {
			_, err := w.Write(make([]byte, usualPartSize+1))
			u := w.(*upload)
			u.written = 2 * growFrom
			require.Equal(t, grows, u.nextPartSize() > usualPartSize, name)
			return err
		}))
	}
}

func TestPartNotesProgressUntilItIsSentAgain(t *testing.T) {
	notes := 0
	p, err := newPart(wait.WithProgress(t.Context(), func() { notes++ }), 10, make(slots, 1), nil)
	require.NoError(t, err)
	defer p.free()
	_, err = p.fill(make([]byte, 10))
	require.NoError(t, err)
	for _, want := range []int{10, 20, 20} { // for a checksum, for the request, and for its retry
		_, err := io.Copy(io.Discard, iotest.OneByteReader(p.reader()))
		require.NoError(t, err)
		require.Equal(t, want, notes)
	}
}

package blob_test

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"github.com/stretchr/testify/require"
	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// A root is a place on the test server.
type root struct{ url.URL }

// newRoot returns a fresh root on S3.
func newRoot(t testing.TB) root { return server("CKPT_TEST_S3").newRoot(t) }

// A server is the variable that holds a test server's URL.
type server string

var servers = map[string]server{"s3": "CKPT_TEST_S3", "gcs": "CKPT_TEST_GCS", "azure": "CKPT_TEST_AZURE"}

func onEveryServer(t *testing.T, test func(*testing.T, server)) {
	for name, s := range servers {
		t.Run(name, func(t *testing.T) { test(t, s) })
	}
}

// newRoot returns a fresh root, which is emptied after the test.
func (s server) newRoot(t testing.TB) root {
	u, err := url.Parse(testenv.Remote(t, string(s)))
	require.NoError(t, err)
	r := root{*u}
	fsys := r.open(t)
	t.Cleanup(func() { require.NoError(t, fsys.Remove(context.Background(), ".")) })
	return r
}

func (r root) with(parameter, value string) root {
	query := r.Query()
	query.Set(parameter, value)
	r.RawQuery = query.Encode()
	return r
}

// key returns the full key of a name.
func (r root) key(name string) *string { return aws.String(strings.Trim(r.Path, "/") + "/" + name) }

// open returns the driver alone, without retries.
func (r root) open(t testing.TB) *blob.FS {
	fsys, err := blob.Open(t.Context(), r.String(), blob.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, fsys.Close()) })
	return fsys
}

// openRetrying returns what a program gets from a URL.
func (r root) openRetrying(t testing.TB) fs.FS {
	fsys, closeFS, err := fsurl.Open(t.Context(), r.String())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, closeFS()) })
	return fsys
}

// sdk returns the bare client, with the SDK's defaults.
func (r root) sdk(t testing.TB) (client *s3.Client) {
	bucket, err := cdk.OpenBucket(t.Context(), r.String())
	require.NoError(t, err)
	defer bucket.Close()
	require.True(t, bucket.As(&client))
	return client
}

// address returns the server's host and port.
func (r root) address() string {
	return cmp.Or(r.Query().Get("domain"), strings.TrimPrefix(r.Query().Get("endpoint"), "http://"))
}

// at returns the same place on another server.
func (r root) at(address string) root {
	if r.Scheme == "azblob" {
		return r.with("domain", address)
	}
	return r.with("endpoint", "http://"+address)
}

// viaHTTP returns the same place behind a proxy.
func (r root) viaHTTP(t testing.TB) (root, *faultproxy.HTTP) {
	proxy := faultproxy.NewHTTP(t, "http://"+r.address())
	return r.at(strings.TrimPrefix(proxy.URL, "http://")), proxy
}

// viaTCP returns the same place at the far end of a link.
func (r root) viaTCP(t testing.TB, link faultproxy.Link) (root, *faultproxy.TCP) {
	proxy := faultproxy.NewTCP(t, r.address(), link)
	return r.at(proxy.Addr()), proxy
}

// multipart is a size that takes three parts, or two of GCS's chunks.
const multipart = 16<<20 + 5

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func writing(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// stream is fs.WriteFile by way of Create, which sends a large file in parts.
func stream(ctx context.Context, fsys fs.FS, name string, data []byte) error {
	if len(data) >= multipart { // GCS would take it in one request if it knew the size
		return fsys.Create(ctx, name, 0, writing(data))
	}
	return fsys.Create(ctx, name, int64(len(data)), writing(data))
}

func requireHolds(t *testing.T, fsys fs.FS, name string, want []byte) {
	t.Helper()
	got, err := fs.ReadFile(t.Context(), fsys, name)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s has other bytes", name)
}

func anyRequest(*http.Request) bool { return true }

func isPart(r *http.Request) bool {
	return r.URL.Query().Has("partNumber") || r.URL.Query().Has("blockid") || r.URL.Query().Has("upload_id")
}

// isPublish matches the request that makes an object appear.
func isPublish(r *http.Request) bool {
	isLastChunk := r.URL.Query().Has("upload_id") && !strings.HasSuffix(r.Header.Get("Content-Range"), "/*")
	return r.Header.Get("If-None-Match") != "" || r.URL.Query().Get("uploadType") == "multipart" || isLastChunk
}

// first matches the first n requests that match does.
func first(n int64, match func(*http.Request) bool) func(*http.Request) bool {
	var seen atomic.Int64
	return func(r *http.Request) bool { return match(r) && seen.Add(1) <= n }
}

func (r root) String() string { return r.URL.String() }

// openPortable returns the driver as it treats a bucket that it knows nothing of.
func (r root) openPortable(t testing.TB) *blob.FS {
	client := s3.New(r.sdk(t).Options(), func(o *s3.Options) { o.Logger = logging.Nop{} })
	bucket, err := s3blob.OpenBucket(t.Context(), client, r.Host, nil)
	require.NoError(t, err)
	fsys := blob.NewPortable(cdk.PrefixedBucket(bucket, *r.key("")))
	t.Cleanup(func() { require.NoError(t, fsys.Close()) })
	return fsys
}

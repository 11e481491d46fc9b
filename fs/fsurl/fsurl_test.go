package fsurl_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func open(t *testing.T, root string) fs.FS {
	fsys, closeFS, err := fsurl.Open(t.Context(), root)
	require.NoError(t, err, root)
	t.Cleanup(func() { require.NoError(t, closeFS()) })
	return fsys
}

// busyServer starts a server that answers every request with 503, and points the
// AWS SDK at it.
func busyServer(t *testing.T) (address string, requests *atomic.Int64) {
	requests = new(atomic.Int64)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		faultproxy.Unavailable(w, r, nil)
	}))
	t.Cleanup(server.Close)
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	t.Setenv("AWS_REGION", "us-east-1")
	t.Setenv("AWS_ENDPOINT_URL", server.URL)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	return server.Listener.Addr().String(), requests
}

func TestEveryKindOfRoot(t *testing.T) {
	testenv.AllRoots(t, func(t *testing.T, root string) {
		fsys := open(t, root)
		require.NoError(t, fs.WriteFile(t.Context(), fsys, "a/b", []byte("x")))
		got, err := fs.ReadFile(t.Context(), open(t, root), "a/b")
		require.NoError(t, err)
		require.Equal(t, "x", string(got))
		_, hasRename := fsys.(fs.DirFS)
		require.Equal(t, strings.HasPrefix(root, "hdfs:") || filepath.IsAbs(root), hasRename)
		require.NotContains(t, fsys.String(), "?")
		require.NoError(t, fsys.Remove(t.Context(), "a"))
	})
}

func TestLocalRoots(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	for root, want := range map[string]string{
		"runs/a":                         "runs/a",
		"run-12:30":                      "run-12:30",
		"50%?#":                          "50%?#",
		"runs//b":                        "runs/b",
		"./s3:/bucket":                   "s3:/bucket",
		"s3/bucket":                      "s3/bucket",
		dir + "/abs":                     "abs",
		"file://" + dir + "/a%20b":       "a b",
		"FILE://localhost" + dir + "/up": "up",
		" file://" + dir + "/pasted\r\n": "pasted",
	} {
		require.NoError(t, fs.WriteFile(t.Context(), open(t, root), "f", nil), root)
		require.FileExists(t, filepath.Join(dir, want, "f"))
	}
}

func TestMistypedRootsAreRefused(t *testing.T) {
	busyServer(t)
	t.Chdir(t.TempDir())
	for root, want := range map[string]string{
		"":                                    "empty",
		"s4://key:hunter2@bucket/a":           `hdfs, s3, s3a`,
		"afs:/bucket":                         `unknown scheme "afs"`,
		`"s3://bucket/a"`:                     "URL inside it",
		"/scratch/hdfs://namenode/a":          "URL inside it",
		"s3://bucket/s3://bucket/a":           "URL inside it",
		"s3:/bucket/a":                        "starts with s3://",
		"S3:bucket":                           "starts with s3://",
		"hdfs//namenode/a":                    "starts with hdfs://",
		"hdfs://user:hunter2/x@namenode/a":    "malformed hdfs://",
		"s3://bucket/100%":                    "%25",
		"file://runs/a":                       "three slashes",
		"file:///runs/a?b":                    "%3F",
		"s3://bucket/a?retry_timeout=5":       "retry_timeout must be a duration",
		"s3://bucket/a?retry_timeout=-1s":     "retry_timeout must be a duration",
		"s3://bucket/a?region=x;key2=hunter2": "'&'",
		"s3://key:hunter2@bucket/a":           "takes no credentials",
	} {
		_, _, err := fsurl.Open(t.Context(), root)
		require.ErrorIs(t, err, fs.ErrInvalid, root)
		require.ErrorContains(t, err, want, root)
		require.NotContains(t, err.Error(), "hunter2")
	}
	made, err := os.ReadDir(".")
	require.NoError(t, err)
	require.Empty(t, made)
}

func TestRetryTimeout(t *testing.T) {
	_, requests := busyServer(t)
	t.Setenv("CKPT_RETRY_TIMEOUT", "0")
	_, err := open(t, "s3://bucket/a").List(t.Context(), ".")
	require.EqualError(t, err, "list s3://bucket/a: SlowDown: busy (gave up after attempt 1)")
	require.EqualValues(t, 1, requests.Swap(0))

	_, err = open(t, "S3://bucket/a?retry_timeout=300ms").List(t.Context(), ".")
	require.ErrorContains(t, err, "gave up")
	require.Greater(t, requests.Load(), int64(1))

	t.Setenv("CKPT_RETRY_TIMEOUT", "soon")
	_, _, err = fsurl.Open(t.Context(), "s3://bucket/a")
	require.ErrorContains(t, err, "CKPT_RETRY_TIMEOUT")
}

func TestConnectingToHDFSIsRetried(t *testing.T) {
	address, _ := busyServer(t)
	proxy := faultproxy.NewTCP(t, address, faultproxy.Link{})
	proxy.SetDown(true)
	_, _, err := fsurl.Open(t.Context(), "hdfs://"+proxy.Addr()+"/a?retry_timeout=300ms")
	require.ErrorContains(t, err, "gave up")
	require.NotContains(t, err.Error(), "attempt 1)")

	_, _, err = fsurl.Open(t.Context(), "hdfs://user:hunter2@"+proxy.Addr()+"/a?retry_timeout=0&token=hunter2")
	require.Error(t, err)
	require.NotContains(t, err.Error(), "hunter2")
}

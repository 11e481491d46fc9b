//go:build !ckpt_slim

package blob_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	iofs "io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	cdk "gocloud.dev/blob"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

func isAboutBucket(r *http.Request) bool {
	return strings.Count(r.URL.Path, "/") == 4 && strings.HasPrefix(r.URL.Path, "/storage/v1/b/")
}

func TestGCSZonalBucketIsRefused(t *testing.T) {
	proxied, proxy := servers["gcs"].newRoot(t).viaHTTP(t)
	_, err := blob.Open(t.Context(), proxied.with("zonal", "true").String(), blob.Options{})
	require.ErrorContains(t, err, "zonal (Rapid) bucket")

	proxy.SetWhen(isAboutBucket, faultproxy.Reply(http.StatusOK, `{"locationType": "zone", "storageClass": "RAPID"}`))
	_, err = blob.Open(t.Context(), proxied.String(), blob.Options{})
	require.ErrorContains(t, err, "zonal (Rapid) bucket")

	// A role for objects may not look at the bucket.
	proxy.SetWhen(isAboutBucket, faultproxy.Reply(http.StatusForbidden, ""))
	require.NoError(t, fs.Touch(t.Context(), proxied.open(t), "f"))
}

// serviceAccount points the SDK at a key whose tokens come from handler.
func serviceAccount(t *testing.T, handler http.HandlerFunc) {
	tokens := httptest.NewServer(handler)
	t.Cleanup(tokens.Close)
	key, err := rsa.GenerateKey(rand.Reader, 1024)
	require.NoError(t, err)
	text, err := json.Marshal(map[string]string{
		"type": "service_account", "client_email": "trainer@example.com", "token_uri": tokens.URL,
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
	})
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "key.json")
	require.NoError(t, os.WriteFile(file, text, 0o600))
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", file)
}

func TestGCSCredentials(t *testing.T) {
	proxied, proxy := servers["gcs"].newRoot(t).viaHTTP(t)
	var status, issued atomic.Int64
	status.Store(http.StatusOK)
	serviceAccount(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(int(status.Load()))
		fmt.Fprintf(w, `{"access_token": "token%d", "expires_in": 1}`, issued.Add(1)) // too short to be used twice
	})
	proxied = proxied.with("anonymous", "false")
	unsigned := proxy.SetWhen(func(r *http.Request) bool { return !strings.HasPrefix(r.Header.Get("Authorization"), "Bearer token") }, faultproxy.Pass)
	fsys := proxied.open(t)
	require.NoError(t, stream(t.Context(), fsys, "f", noise(multipart)))
	requireHolds(t, fsys, "f", noise(multipart))
	require.Zero(t, unsigned.Load())
	require.Greater(t, issued.Load(), int64(3))

	status.Store(http.StatusServiceUnavailable)
	requireFailures(t, fsys, true, "get a Google token")
	status.Store(http.StatusBadRequest)
	_, err := fsys.Stat(t.Context(), "f")
	require.ErrorIs(t, err, iofs.ErrPermission)

	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", filepath.Join(t.TempDir(), "none"))
	_, err = blob.Open(t.Context(), proxied.String(), blob.Options{})
	require.ErrorContains(t, err, "no Google credentials")
	require.NotErrorIs(t, err, fs.ErrNotExist)
}

func TestGCSSendsOneRequestUntilOneBreaks(t *testing.T) {
	proxied, proxy := servers["gcs"].newRoot(t).viaHTTP(t)
	fsys, data := proxied.openRetrying(t), noise(multipart)
	chunks := proxy.SetWhen(isPart, faultproxy.Pass)
	require.NoError(t, fsys.Create(t.Context(), "whole", multipart, writing(data)))
	require.ErrorIs(t, fsys.Create(t.Context(), "whole", multipart, writing(data)), fs.ErrExist)
	require.Zero(t, chunks.Load())

	require.Error(t, fsys.Create(t.Context(), "half", multipart, func(w io.Writer) error {
		_, _ = w.Write(data[:multipart/2])
		return io.ErrNoProgress
	}))
	_, err := fsys.Stat(t.Context(), "half")
	require.ErrorIs(t, err, fs.ErrNotExist)

	isOneRequest := func(r *http.Request) bool { return r.URL.Query().Get("uploadType") == "multipart" }
	cut := proxy.SetWhen(first(2, isOneRequest), faultproxy.HangUp)
	require.NoError(t, fsys.Create(t.Context(), "chunked", multipart, writing(data)))
	require.EqualValues(t, 1, cut.Load())
	requireHolds(t, fsys, "chunked", data)
}

func TestGCSStreamThatAlwaysBreaksEnds(t *testing.T) {
	proxied, proxy := servers["gcs"].newRoot(t).viaHTTP(t)
	fsys := proxied.open(t)
	proxy.Set(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Length", "9")
		_ = http.NewResponseController(w).Flush()
		faultproxy.HangUp(w, r, nil)
	})
	_, err := fs.ReadFile(t.Context(), fsys, "f")
	require.True(t, fs.IsTransient(err), "%v", err)
}

func TestGCSBucketOpenedByTheCaller(t *testing.T) {
	r := servers["gcs"].newRoot(t)
	t.Setenv("STORAGE_EMULATOR_HOST", r.address())
	bucket, err := cdk.OpenBucket(t.Context(), "gs://"+r.Host+"?prefix="+*r.key("sub/"))
	require.NoError(t, err)
	fsys, err := blob.New(t.Context(), bucket, "mine", blob.Options{})
	require.NoError(t, err)
	defer fsys.Close()
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "f", []byte("x")))

	r.RawQuery = "" // the variable is enough
	requireHolds(t, r.open(t), "sub/f", []byte("x"))
}

package blob_test

// These tests cover the ways in which S3 servers differ from MinIO over HTTP.

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

func TestS3OverTLS(t *testing.T) {
	r := newRoot(t)
	proxy, certificate := faultproxy.NewHTTPS(t, r.Query().Get("endpoint"))
	t.Setenv("AWS_CA_BUNDLE", certificate)
	open := func(t *testing.T) fs.FS { return newRoot(t).with("endpoint", proxy.URL).openRetrying(t) }
	fstest.TestFS(t, open)

	fsys, data := open(t), noise(25<<20)
	require.NoError(t, fsys.Create(t.Context(), "in parts of 24 MiB", 200<<30, writing(data)))
	requireHolds(t, fsys, "in parts of 24 MiB", data)
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "whole", data))
	requireHolds(t, fsys, "whole", data)
}

// Ceph ignores If-None-Match on a multipart upload.
func TestS3LargeRecordIsOneRequest(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	fsys := proxied.openRetrying(t)
	requests := proxy.SetWhen(anyRequest, faultproxy.Pass)
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "f", noise(multipart)))
	require.EqualValues(t, 1, requests.Load())
	require.ErrorIs(t, fs.WriteFile(t.Context(), fsys, "f", noise(multipart+1)), fs.ErrExist)
	requireHolds(t, fsys, "f", noise(multipart))
}

func hasCRC(r *http.Request) bool {
	for name := range r.Header {
		if strings.Contains(name, "Checksum") {
			return true
		}
	}
	return false
}

func TestS3ServerThatRefusesCRCHeaders(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	proxy.SetWhen(hasCRC, s3Failure(http.StatusNotImplemented, "NotImplemented"))
	fsys := proxied.with("request_checksum_calculation", "when_required").open(t)
	require.NoError(t, fs.Touch(t.Context(), fsys, "d/small"))
	require.NoError(t, stream(t.Context(), fsys, "d/large", noise(multipart)))
	require.NoError(t, fsys.Remove(t.Context(), "d"))
	_, err := fsys.Stat(t.Context(), "d")
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestS3TroubleThatAWSReportsAsARefusal(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	fsys := proxied.open(t)
	for code, status := range map[string]int{"ThrottlingException": 400, "KMS.ThrottlingException": 400, "RequestTimeTooSkewed": 403} {
		proxy.Set(s3Failure(status, code))
		requireFailures(t, fsys, true, code)
	}
}

func TestS3WrongRegionNamesTheRightOne(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	proxy.Set(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		s3Failure(http.StatusMovedPermanently, "PermanentRedirect")(w, r, nil)
	})
	requireFailures(t, proxied.open(t), false, "?region=eu-west-1")
}

func TestS3AIsS3(t *testing.T) {
	r := newRoot(t)
	hadoop := r
	hadoop.Scheme = "s3a"
	require.NoError(t, fs.WriteFile(t.Context(), hadoop.openRetrying(t), "f", []byte("x")))
	requireHolds(t, r.open(t), "f", []byte("x"))
}

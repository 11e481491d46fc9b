package blob_test

import (
	"context"
	"io"
	iofs "io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

// errorsOf makes every kind of call on a name, and returns the errors.
func errorsOf(ctx context.Context, fsys fs.FS, name string) map[string]error {
	errs := map[string]error{}
	_, errs["stat"] = fsys.Stat(ctx, name)
	_, errs["stat root"] = fsys.Stat(ctx, ".")
	_, errs["list"] = fsys.List(ctx, name)
	_, errs["list root"] = fsys.List(ctx, ".")
	_, errs["read"] = fs.ReadFile(ctx, fsys, name)
	errs["create"] = fs.WriteFile(ctx, fsys, name, nil)
	errs["remove"] = fsys.Remove(ctx, name)
	return errs
}

// requireFailures checks that every call fails, and not as if for lack of a file.
func requireFailures(t *testing.T, fsys fs.FS, transient bool, text string) {
	t.Helper()
	for call, err := range errorsOf(t.Context(), fsys, "f") {
		require.ErrorContains(t, err, text, call)
		require.Equal(t, transient, fs.IsTransient(err), "%s: %v", call, err)
		for _, misleading := range []error{fs.ErrNotExist, fs.ErrExist, io.EOF, io.ErrUnexpectedEOF} {
			require.NotErrorIs(t, err, misleading, call)
		}
	}
}

func TestMissingBucketIsNotAnEmptyOne(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		r.Host += "-mistyped"
		requireFailures(t, r.open(t), false, "")
		if r.Scheme == "s3" {
			requireFailures(t, r.open(t), false, "NoSuchBucket")
			requireFailures(t, r.openPortable(t), false, "NoSuchBucket")
		}
		if r.Scheme == "gs" {
			requireFailures(t, r.open(t), false, "the bucket does not exist")
		}
	})
}

func TestOutages(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		for _, fault := range []faultproxy.Fault{
			faultproxy.Unavailable, faultproxy.HangUp,
			faultproxy.Reply(http.StatusBadGateway, "<html>Bad Gateway"), faultproxy.Reply(http.StatusTooManyRequests, ""),
		} {
			proxy.Set(fault)
			requireFailures(t, fsys, true, fsys.String())
		}
		proxy.Set(faultproxy.Reply(http.StatusNotFound, "<html>some web server</html>"))
		requireFailures(t, fsys, false, "Found")
	})
}

func TestS3WebPageIsNotAListing(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	for _, body := range []string{"", "<html><body>Welcome</body></html>", "<ListAllMyBucketsResult/>", "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"} {
		proxy.Set(faultproxy.Reply(http.StatusOK, body))
		_, err := proxied.open(t).List(t.Context(), ".")
		require.ErrorContains(t, err, "not an S3 listing", body)
	}
}

func TestS3WrongCredentials(t *testing.T) {
	r := newRoot(t)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
	requireFailures(t, r.open(t), false, "")
	for call, err := range errorsOf(t.Context(), r.open(t), "f") {
		require.ErrorIs(t, err, iofs.ErrPermission, call)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestS3MissingTokenFileIsNotAMissingCheckpoint(t *testing.T) {
	r := newRoot(t).with("role", "arn:aws:iam::1:role/r").with("web_identity_token_file", filepath.Join(t.TempDir(), "token"))
	_, err := blob.Open(t.Context(), r.String(), blob.Options{})
	require.ErrorContains(t, err, "no AWS credentials")
	require.NotErrorIs(t, err, fs.ErrNotExist)
}

func TestS3UntrustedServerIsNotRetried(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	requireFailures(t, newRoot(t).with("endpoint", server.URL).open(t), false, "certificate")
}

func TestSilentServerTimesOut(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaTCP(t, faultproxy.Link{})
		var fsys *blob.FS
		for fsys == nil { // a busy machine may be that slow to answer Open
			var err error
			fsys, err = blob.Open(t.Context(), proxied.String(), blob.Options{Timeout: 50 * time.Millisecond})
			require.True(t, err == nil || fs.IsTransient(err), "%v", err)
		}
		defer fsys.Close()
		proxy.SetSilent(true)
		requireFailures(t, fsys, true, "timeout")
	})
}

func TestWinnerIsNeverToldItLost(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		for name, fault := range map[string]faultproxy.Fault{"503": faultproxy.Unavailable, "cut": faultproxy.HangUp, "sent twice": faultproxy.Pass} {
			for kind, data := range map[string][]byte{"/small": noise(10), "/large": noise(multipart)} {
				hits := proxy.SetWhen(first(1, isPublish), faultproxy.AfterEffect(fault))
				require.NoError(t, stream(t.Context(), fsys, name+kind, data), name+kind)
				require.EqualValues(t, 1, hits.Load())
				requireHolds(t, fsys, name+kind, data)
			}
			proxy.SetWhen(first(1, isPublish), faultproxy.AfterEffect(fault))
			require.ErrorIs(t, fs.WriteFile(t.Context(), proxied.openRetrying(t), name+"/small", noise(10)), fs.ErrExist, "nor a loser that it won")
		}
	})
}

// A server may refuse, and hang up, while the body is still on its way.
func TestLoserHearsSoAtAnySize(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		fsys := s.newRoot(t).with("retry_timeout", "20s").openRetrying(t)
		require.NoError(t, fs.Touch(t.Context(), fsys, "f"))
		for size := 64 << 10; size <= 8<<20; size *= 2 {
			require.ErrorIs(t, fs.WriteFile(t.Context(), fsys, "f", make([]byte, size)), fs.ErrExist, size)
		}
	})
}

func TestS3ConflictIsRetried(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	hits := proxy.SetWhen(first(2, isPublish), faultproxy.Reply(http.StatusConflict, "<Error><Code>ConditionalRequestConflict</Code></Error>"))
	require.NoError(t, fs.WriteFile(t.Context(), proxied.openRetrying(t), "f", nil))
	require.EqualValues(t, 2, hits.Load())
}

func TestFailedPartDoesNotRestartTheUpload(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		for name, fault := range map[string]faultproxy.Fault{
			"503": faultproxy.Unavailable,
			"cut": faultproxy.HangUp,
		} {
			hits := proxy.SetWhen(first(2, isPart), fault)
			require.NoError(t, stream(t.Context(), fsys, name, noise(multipart)))
			require.EqualValues(t, 2, hits.Load())
			requireHolds(t, fsys, name, noise(multipart))
		}
	})
}

func TestS3ErrorInsideASuccessfulReply(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	fsys := proxied.open(t)
	proxy.SetWhen(first(1, isPublish), faultproxy.Reply(http.StatusOK, "<Error><Code>InternalError</Code></Error>"))
	require.NoError(t, stream(t.Context(), fsys, "d/a", noise(9<<20)))
	requireHolds(t, fsys, "d/a", noise(9<<20))

	require.NoError(t, fs.Touch(t.Context(), fsys, "d/b"))
	proxy.SetWhen(func(r *http.Request) bool { return r.URL.Query().Has("delete") },
		faultproxy.Reply(http.StatusOK, "<DeleteResult><Error><Key>d/b</Key><Code>AccessDenied</Code></Error></DeleteResult>"))
	require.ErrorIs(t, fsys.Remove(t.Context(), "d"), iofs.ErrPermission)
}

func TestBrokenReadIsResumed(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaTCP(t, faultproxy.Link{})
		data := noise(3 << 20)
		require.NoError(t, stream(t.Context(), proxied.open(t), "f", data))

		proxy.CutAfter(1 << 20)
		_, err := fs.ReadFile(t.Context(), proxied.open(t), "f")
		require.True(t, fs.IsTransient(err), "%v", err)
		require.NotErrorIs(t, err, io.ErrUnexpectedEOF, "that would pass for a truncated file")

		proxy.CutAfter(1 << 20)
		requireHolds(t, proxied.openRetrying(t), "f", data)
		require.False(t, proxy.CutPending())
	})
}

func TestServerThatIgnoresRanges(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		proxy.Set(faultproxy.Reply(http.StatusOK, "the whole object"))
		_, err := fsys.Open(t.Context(), "f", 4, 5)
		require.Error(t, err)
		require.Regexp(t, "ignored the range|partial request not satisfied", err.Error())
	})
}

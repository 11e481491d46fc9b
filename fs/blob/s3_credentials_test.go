package blob_test

import (
	"fmt"
	iofs "io/fs"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

// A role gets real temporary credentials from the test server, behind a proxy that
// ends them when it is told to and not when the client expects.
type role struct {
	root
	proxy *faultproxy.HTTP

	mu      sync.Mutex
	expired map[string]bool
}

func newRole(t *testing.T) *role {
	proxied, proxy := newRoot(t).viaHTTP(t)
	t.Setenv("AWS_ENDPOINT_URL_STS", proxied.Query().Get("endpoint"))
	return &role{root: proxied.with("role", "arn:minio:iam:::role/trainer"), proxy: proxy, expired: map[string]bool{}}
}

// expireAt ends the credentials that the first matching request carries, and returns
// a function that reports whether one came.
func (r *role) expireAt(match func(*http.Request) bool, code string) (happened func() bool) {
	match = first(1, match)
	came := false
	r.proxy.SetWhen(func(request *http.Request) bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		token := request.Header.Get("X-Amz-Security-Token")
		if token != "" && match(request) {
			r.expired[token], came = true, true
		}
		return r.expired[token]
	}, s3Failure(http.StatusBadRequest, code))
	return func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return came
	}
}

func TestS3CredentialsExpireAtAnyRequestOfASave(t *testing.T) {
	r := newRole(t)
	fsys := r.with("retry_timeout", "30s").openRetrying(t)
	saver := openSaver(t, fsys, checkpoint.Options{Keep: checkpoint.Policy{Last: 1}})
	for step := int64(1); ; step++ {
		happened := r.expireAt(nth(step), "ExpiredToken")
		require.NoError(t, saveStep(t, saver, step, 1000), "request %d", step)
		if !happened() {
			require.Greater(t, step, int64(5))
			break
		}
		require.Equal(t, step, loadStep(t, fsys, 1000))
	}
}

func TestS3ExpiryDoesNotRestartAnUpload(t *testing.T) {
	r := newRole(t)
	fsys := r.open(t)
	happened := r.expireAt(isPart, "TokenRefreshRequired")
	require.NoError(t, stream(t.Context(), fsys, "f", noise(multipart)))
	require.True(t, happened())
	requireHolds(t, fsys, "f", noise(multipart))
}

func TestS3FixedCredentialsThatExpiredAreNotRetried(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	proxy.Set(s3Failure(http.StatusBadRequest, "ExpiredToken"))
	for call, err := range errorsOf(t.Context(), proxied.open(t), "f") {
		require.ErrorIs(t, err, iofs.ErrPermission, call)
		require.ErrorContains(t, err, "cannot be renewed", call)
	}
}

func TestS3RoleKeepsTheOtherParameters(t *testing.T) {
	r := newRole(t)
	fsys := r.with("request_checksum_calculation", "when_required").open(t)
	wrong := r.proxy.SetWhen(func(r *http.Request) bool { return hasCRC(r) || r.Header.Get("X-Amz-Security-Token") == "" }, faultproxy.Pass)
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "f", []byte("x")))
	require.Zero(t, wrong.Load())

	config := filepath.Join(t.TempDir(), "config")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, "[profile p]\nrequest_checksum_calculation = when_required\naws_access_key_id = %s\naws_secret_access_key = %s\n",
		os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY")), 0o600))
	t.Setenv("AWS_CONFIG_FILE", config)
	fsys = r.with("profile", "p").open(t)
	wrong.Store(0) // the request for credentials had no token
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "g", []byte("x")))
	require.Zero(t, wrong.Load())
}

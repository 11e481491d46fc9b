package blob_test

import (
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
)

func staySilent(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

func TestS3SilentPartIsRepeatedOnlyWhileOthersGetThrough(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	fsys, err := blob.Open(t.Context(), proxied.String(), blob.Options{Timeout: time.Second})
	require.NoError(t, err)
	defer fsys.Close()
	data := noise(8<<20 + 1) // two parts

	hits := proxy.SetWhen(isPart, staySilent)
	require.True(t, fs.IsTransient(stream(t.Context(), fsys, "f", data)))
	require.LessOrEqual(t, hits.Load(), int64(2))

	proxy.SetWhen(first(1, func(r *http.Request) bool { return r.URL.Query().Get("partNumber") == "1" }), staySilent)
	require.NoError(t, stream(t.Context(), fsys, "f", data))
}

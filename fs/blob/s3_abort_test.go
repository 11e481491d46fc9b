package blob_test

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fsurl"
)

// TestWriterToKill is the process that killMidUpload starts.
func TestWriterToKill(t *testing.T) {
	if rawURL := os.Getenv("CKPT_ROOT_OF_KILLED_WRITER"); rawURL != "" {
		fsys, _, err := fsurl.Open(t.Context(), rawURL)
		require.NoError(t, err)
		require.NoError(t, saveStep(t, openSaver(t, fsys, checkpoint.Options{}), 1, multipart))
	}
}

// killMidUpload kills a writer as it sends a part, and returns the name of that file.
func killMidUpload(t *testing.T, r root) string {
	proxied, proxy := r.viaHTTP(t)
	writer := exec.Command(os.Args[0], "-test.run=^TestWriterToKill$")
	writer.Env = append(os.Environ(), "CKPT_ROOT_OF_KILLED_WRITER="+proxied.String())
	sending := make(chan string, 8)
	proxy.SetWhen(isPart, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		sending <- r.URL.Path
		<-r.Context().Done()
	})
	require.NoError(t, writer.Start())
	_, name, _ := strings.Cut(<-sending, *r.key(""))
	require.NoError(t, writer.Process.Kill())
	require.Error(t, writer.Wait())
	return name
}

func (r root) countUploads(t *testing.T, name string) int {
	out, err := r.sdk(t).ListMultipartUploads(t.Context(), &s3.ListMultipartUploadsInput{Bucket: &r.Host, Prefix: r.key(name)})
	require.NoError(t, err)
	return len(out.Uploads)
}

func TestS3PruneAbortsTheUploadsOfAKilledWriter(t *testing.T) {
	r := newRoot(t)
	nested := r
	nested.Path += "/nested"
	name, nestedName := killMidUpload(t, r), killMidUpload(t, nested)
	prune := func(r root) {
		_, err := checkpoint.Store{FS: r.openRetrying(t)}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
		require.NoError(t, err)
	}
	prune(r)
	require.Equal(t, 1, r.countUploads(t, name), "the newest writer may be alive")

	require.NoError(t, saveStep(t, openSaver(t, r.openRetrying(t), checkpoint.Options{}), 2, 10))
	denied, proxy := r.viaHTTP(t)
	proxy.SetWhen(func(r *http.Request) bool { return r.URL.Query().Has("uploads") }, s3Failure(http.StatusForbidden, "AccessDenied"))
	prune(denied)
	prune(r)
	require.Zero(t, r.countUploads(t, name))
	require.Equal(t, 1, nested.countUploads(t, nestedName), "another root's upload")

	require.NoError(t, nested.open(t).AbortUploads(t.Context(), func(string) bool { return true }))
}

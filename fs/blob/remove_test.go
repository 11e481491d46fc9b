//go:build !ckpt_slim

package blob_test

import (
	"context"
	"fmt"
	iofs "io/fs"
	"log/slog"
	mimeparts "mime/multipart"
	"net/http"
	"net/textproto"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

func onGCSAndAzure(t *testing.T, test func(*testing.T, server)) {
	for _, name := range []string{"gcs", "azure"} {
		t.Run(name, func(t *testing.T) { test(t, servers[name]) })
	}
}

func requireEmpty(t *testing.T, fsys fs.FS, dir string) {
	t.Helper()
	left, err := fsys.List(t.Context(), dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestDeletesGoInBatches(t *testing.T) {
	onGCSAndAzure(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		names := []string{"d/w.bin%packed", "d/a b+c", "d/q?x=1#f", "d/模型", "d/a%2Fb", "d/a&b=c;d", "dd/stays"}
		for i := range 260 { // more than one batch of either store
			names = append(names, fmt.Sprint("d/", i))
		}
		require.NoError(t, parallel.Each(t.Context(), 8, len(names), func(ctx context.Context, i int) error { return fs.Touch(ctx, fsys, names[i]) }))

		singles := proxy.SetWhen(isDelete, faultproxy.Pass)
		require.NoError(t, fsys.Remove(t.Context(), "d"))
		require.EqualValues(t, 1, singles.Load(), "only for a file called d")
		requireEmpty(t, fsys, "d")
		requireHolds(t, fsys, "dd/stays", nil)
	})
}

// batchReply answers a batch with one part for each ID, without asking the server.
func batchReply(status string, ids ...string) faultproxy.Fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		parts, isAzure := mimeparts.NewWriter(w), r.URL.Query().Has("comp")
		w.Header().Set("Content-Type", "multipart/mixed; boundary="+parts.Boundary())
		if isAzure {
			w.WriteHeader(http.StatusAccepted)
		}
		for _, id := range ids {
			if !isAzure {
				id = "<response-" + id + ">"
			}
			part, _ := parts.CreatePart(textproto.MIMEHeader{"Content-Type": {"application/http"}, "Content-ID": {id}})
			fmt.Fprintf(part, "HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n", status)
		}
		_ = parts.Close()
	}
}

func TestWhatABatchLeavesIsDeletedSingly(t *testing.T) {
	onGCSAndAzure(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.open(t)
		fill := func() {
			require.NoError(t, fs.Touch(t.Context(), fsys, "d/a"))
			require.NoError(t, fs.Touch(t.Context(), fsys, "d/b"))
		}
		for name, fault := range map[string]faultproxy.Fault{
			"refused":     faultproxy.Reply(http.StatusForbidden, ""),
			"unknown":     faultproxy.Reply(http.StatusNotFound, ""),
			"web page":    faultproxy.Reply(http.StatusOK, "<html>Welcome"),
			"calls fail":  batchReply("503 Service Unavailable", "0", "1"),
			"no answers":  batchReply("204 No Content"),
			"foreign IDs": batchReply("204 No Content", "7", "8"),
		} {
			fill()
			batches := proxy.SetWhen(isBatch, fault)
			require.NoError(t, fsys.Remove(t.Context(), "d"), name)
			require.EqualValues(t, 1, batches.Load(), name)
			requireEmpty(t, fsys, "d")
		}

		fill()
		proxy.SetWhen(isBatch, faultproxy.Unavailable)
		require.True(t, fs.IsTransient(fsys.Remove(t.Context(), "d")), "a busy server gets no flood of single requests")
		proxy.SetWhen(func(r *http.Request) bool { return isBatch(r) || isDelete(r) }, faultproxy.Reply(http.StatusForbidden, ""))
		require.ErrorIs(t, fsys.Remove(t.Context(), "d"), iofs.ErrPermission)
		proxy.Set(faultproxy.Pass)
	})
}

func TestGCSWarnsAWriterOfSoftDelete(t *testing.T) {
	for seconds, warnings := range map[int]int{0: 0, 7 * 24 * 3600: 1} {
		proxied, proxy := servers["gcs"].newRoot(t).viaHTTP(t)
		proxy.SetWhen(isAboutBucket, faultproxy.Reply(http.StatusOK,
			fmt.Sprintf(`{"softDeletePolicy": {"retentionDurationSeconds": "%d", "effectiveTime": "2025-01-01T00:00:00Z"}}`, seconds)))
		var log strings.Builder
		saver := openSaver(t, proxied.openRetrying(t), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		for step := range int64(3) {
			require.NoError(t, saveStep(t, saver, step, 10))
		}
		require.Equal(t, warnings, strings.Count(log.String(), "for 7 more days"), log.String())
		require.Equal(t, warnings, strings.Count(log.String(), "soft delete"), log.String())
	}
}

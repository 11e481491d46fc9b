package blob_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func openSaver(t testing.TB, fsys fs.FS, options checkpoint.Options) *checkpoint.Saver {
	saver, err := checkpoint.Open(t.Context(), fsys, options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, saver.Close()) })
	return saver
}

func modelOf(t testing.TB, weights []byte) checkpoint.Part {
	scope := new(tensor.Scope)
	require.NoError(t, scope.Add("w", tensor.Of(weights, int64(len(weights)))))
	return checkpoint.Part{Name: "model", State: copied{scope}}
}

// A copied state has no stable memory, so that a file of a modest size is sent in parts.
type copied struct{ checkpoint.Snapshotter }

func (c copied) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := c.Snapshotter.Capture(ctx, req)
	if err != nil {
		return nil, err
	}
	for i := range snapshot.Files {
		snapshot.Files[i].Stable = nil
	}
	return snapshot, nil
}

func TestScopeIsOneRequestUntilOneBreaks(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys := proxied.openRetrying(t)
		saver := openSaver(t, fsys, checkpoint.Options{})
		save := func(step int64) {
			model := modelOf(t, weightsAt(step, multipart))
			model.State = model.State.(copied).Snapshotter
			_, err := saver.SaveCheckpoint(t.Context(), trainstatus.Status{Step: step}, model)
			require.NoError(t, err)
			require.Equal(t, step, loadStep(t, fsys, multipart))
		}
		parts := proxy.SetWhen(isPart, faultproxy.Pass)
		save(1)
		require.Zero(t, parts.Load())

		if proxied.Scheme != "gs" { // which sends no length
			cut := proxy.SetWhen(func(r *http.Request) bool { return r.ContentLength >= multipart }, faultproxy.HangUp)
			save(2)
			require.EqualValues(t, 1, cut.Load())
		}
	})
}

// weightsAt differs from step to step.
func weightsAt(step int64, size int) []byte { return noise(size + int(step))[:size] }

func saveStep(t *testing.T, saver *checkpoint.Saver, step int64, size int) error {
	_, err := saver.SaveCheckpoint(t.Context(), trainstatus.Status{Step: step}, modelOf(t, weightsAt(step, size)))
	return err
}

// loadStep returns the newest step, having checked its weights.
func loadStep(t *testing.T, fsys fs.FS, size int) int64 {
	t.Helper()
	weights := make([]byte, size)
	info, err := checkpoint.Store{FS: fsys}.Load(t.Context(), checkpoint.Newest, modelOf(t, weights))
	require.NoError(t, err)
	require.Empty(t, info.Skipped)
	require.True(t, bytes.Equal(weightsAt(info.Status.Step, size), weights))
	return info.Status.Step
}

// nth matches the nth request from now.
func nth(n int64) func(*http.Request) bool {
	var seen atomic.Int64
	return func(*http.Request) bool { return seen.Add(1) == n }
}

func TestSaveSurvivesAFaultInAnyRequest(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		for name, fault := range map[string]faultproxy.Fault{
			"503":              faultproxy.Unavailable,
			"503 after effect": faultproxy.AfterEffect(faultproxy.Unavailable),
			"reply lost":       faultproxy.AfterEffect(faultproxy.HangUp),
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				r := s.newRoot(t)
				proxied, proxy := r.viaHTTP(t)
				saver, direct := openSaver(t, proxied.openRetrying(t), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}}), r.open(t)
				require.NoError(t, saveStep(t, saver, 0, 1000))
				for step := int64(1); ; step++ {
					hits := proxy.SetWhen(nth(step), fault)
					require.NoError(t, saveStep(t, saver, step, 1000), "request %d", step)
					require.Equal(t, step, loadStep(t, direct, 1000))
					if hits.Load() == 0 {
						require.Greater(t, step, int64(5))
						return
					}
				}
			})
		}
	})
}

func TestOutageFromAnyRequestOnEndsInAWholeCheckpoint(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		proxied, proxy := r.viaHTTP(t)
		saver, direct := openSaver(t, proxied.with("retry_timeout", "0").openRetrying(t), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}}), r.open(t)
		unknown := 0
		for n := int64(1); ; n++ {
			proxy.Set(faultproxy.Pass)
			require.NoError(t, saveStep(t, saver, 2*n, 1000), "after an outage from request %d", n-1)
			// The last request to get through takes effect unheard.
			hits := proxy.SetWhen(nth(n), faultproxy.AfterEffect(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				proxy.Set(faultproxy.HangUp)
				faultproxy.HangUp(w, r, server)
			}))
			err := saveStep(t, saver, 2*n+1, 1000)
			switch got := loadStep(t, direct, 1000); {
			case err == nil:
				require.Equal(t, 2*n+1, got, "an acknowledged save was lost")
			case errors.Is(err, checkpoint.ErrUnknownOutcome):
				unknown++
				require.Contains(t, []int64{2 * n, 2*n + 1}, got)
			default:
				requireOutage(t, err)
				require.Equal(t, 2*n, got, "a failed save was committed")
			}
			if hits.Load() == 0 {
				require.Positive(t, unknown)
				return
			}
		}
	})
}

func TestCommitWhoseReplyIsLostCountsOnce(t *testing.T) {
	r := newRoot(t)
	proxied, proxy := r.viaHTTP(t)
	saver := openSaver(t, proxied.openRetrying(t), checkpoint.Options{})
	// The driver's own look at the outcome fails too, so the retry meets the manifest.
	var requests atomic.Int64
	proxy.Set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		switch isManifest := strings.HasSuffix(r.URL.Path, "/manifest.json"); {
		case isManifest && r.Method == http.MethodHead:
			faultproxy.Unavailable(w, r, server)
		case isManifest && isPublish(r) && requests.Add(1) == 1:
			faultproxy.AfterEffect(faultproxy.HangUp)(w, r, server)
		default:
			server.ServeHTTP(w, r)
		}
	})
	require.NoError(t, saveStep(t, saver, 7, 1000))
	require.EqualValues(t, 2, requests.Load())
	infos, err := checkpoint.Store{FS: r.open(t)}.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 1)
	require.EqualValues(t, 7, loadStep(t, r.open(t), 1000))
}

func TestSaveAndLoadSurviveCutConnections(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaTCP(t, faultproxy.Link{})
		fsys := proxied.openRetrying(t)
		saver := openSaver(t, fsys, checkpoint.Options{})
		for step, cutAfter := range []int64{1, 5000, 5 << 20, multipart} {
			proxy.CutAfter(cutAfter)
			require.NoError(t, saveStep(t, saver, int64(step), multipart))
			require.False(t, proxy.CutPending())
			proxy.CutAfter(cutAfter)
			require.EqualValues(t, step, loadStep(t, fsys, multipart))
			require.False(t, proxy.CutPending())
		}
	})
}

func requireOutage(t *testing.T, err error) {
	t.Helper()
	require.Error(t, err)
	for _, verdict := range []error{checkpoint.ErrNoCheckpoint, checkpoint.ErrCorrupt, checkpoint.ErrIncompatible, checkpoint.ErrFenced} {
		require.NotErrorIs(t, err, verdict)
	}
}

func TestFailedReadIsNeverAVerdict(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		saver := openSaver(t, r.openRetrying(t), checkpoint.Options{Compress: true})
		require.NoError(t, saveStep(t, saver, 1, 1000))
		require.NoError(t, saveStep(t, saver, 2, 1000))

		halfReply := func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			reply := httptest.NewRecorder()
			server.ServeHTTP(reply, r)
			if r.Method != http.MethodHead {
				maps.Copy(w.Header(), reply.Header())
				w.WriteHeader(reply.Code)
				_, _ = w.Write(reply.Body.Bytes()[:reply.Body.Len()/2])
				_ = http.NewResponseController(w).Flush()
			}
			faultproxy.HangUp(w, r, server)
		}
		proxied, proxy := r.viaHTTP(t)
		store := checkpoint.Store{FS: proxied.with("retry_timeout", "0").openRetrying(t)}
		for _, fault := range []faultproxy.Fault{faultproxy.Unavailable, faultproxy.Reply(http.StatusForbidden, ""), halfReply} {
			for n := int64(1); ; n++ {
				hits := proxy.SetWhen(nth(n), fault)
				info, err := store.Load(t.Context(), checkpoint.Newest, modelOf(t, make([]byte, 1000)))
				if err != nil {
					requireOutage(t, err)
				} else {
					require.EqualValues(t, 2, info.Status.Step, "fell back at request %d", n)
				}
				if hits.Load() == 0 {
					require.NoError(t, err)
					break
				}
			}
		}
	})
}

func TestUnreachableRootIsNotAnEmptyOne(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		mistyped := s.newRoot(t)
		mistyped.Host += "-mistyped"
		down, proxy := s.newRoot(t).viaTCP(t, faultproxy.Link{})
		stores := []checkpoint.Store{{FS: mistyped.openRetrying(t)}, {FS: fs.Retry(down.open(t), fs.RetryOptions{Timeout: 20 * time.Millisecond})}}
		proxy.SetDown(true)
		for _, store := range stores {
			_, err := checkpoint.Open(t.Context(), store.FS, checkpoint.Options{})
			requireOutage(t, err)
			_, err = store.List(t.Context())
			requireOutage(t, err)
			for _, number := range []int64{checkpoint.Newest, 1} {
				_, err = store.Load(t.Context(), number, modelOf(t, nil))
				requireOutage(t, err)
				_, err = store.Verify(t.Context(), number)
				requireOutage(t, err)
			}
		}
	})
}

func TestStoreThatIgnoresIfNoneMatchIsRefused(t *testing.T) {
	r := newRoot(t)
	options := r.sdk(t).Options()
	credentials, err := options.Credentials.Retrieve(t.Context())
	require.NoError(t, err)
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	ignoring := faultproxy.WithoutHeader("If-None-Match", func(r *http.Request) {
		assert.NoError(t, signer.SignHTTP(r.Context(), credentials, r, r.Header.Get("X-Amz-Content-Sha256"), "s3", options.Region, time.Now()))
	})
	proxied, proxy := r.viaHTTP(t)
	// No 503 may pass for a refusal to overwrite.
	for n := int64(1); n <= 4; n++ {
		isNth := nth(n)
		proxy.Set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if isPublish(r) && isNth(r) {
				faultproxy.Unavailable(w, r, server)
			} else {
				ignoring(w, r, server)
			}
		})
		_, err = checkpoint.Open(t.Context(), proxied.openRetrying(t), checkpoint.Options{})
		require.ErrorContains(t, err, "If-None-Match")
	}
}

// saveAwkwardNames commits two folders whose names S3 forbids or mangles, and
// returns the files of the second.
func saveAwkwardNames(t *testing.T, fsys fs.FS) map[string]string {
	files := map[string]string{}
	names := []string{"a b+c%41", "line\nbreak", "__0x2f__", "x../y", `back\slash`, ".hidden", "empty", strings.Repeat("é", 120)}
	if runtime.GOOS == "linux" {
		names = append(names, "not utf-8 \xff")
	}
	saver := openSaver(t, fsys, checkpoint.Options{Incremental: true})
	for step := range int64(2) {
		dir := t.TempDir()
		files["step"] = fmt.Sprint(step)
		for _, name := range names {
			files[name] = strings.TrimPrefix(name, "empty")
		}
		for name, text := range files {
			require.NoError(t, fs.WriteFile(t.Context(), fs.Local(dir), name, []byte(text)))
		}
		_, err := saver.SaveCheckpoint(t.Context(), trainstatus.Status{Step: step}, checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: dir}})
		require.NoError(t, err)
	}
	return files
}

func requireRestores(t *testing.T, fsys fs.FS, files map[string]string) {
	t.Helper()
	store := checkpoint.Store{FS: fsys}
	infos, err := store.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, 2)
	for _, info := range infos {
		damage, err := store.Verify(t.Context(), info.Number)
		require.NoError(t, err)
		require.Empty(t, damage)
	}
	dir := t.TempDir()
	_, err = store.ExtractMatching(t.Context(), dir, checkpoint.ExtractOptions{})
	require.NoError(t, err)
	for name, text := range files {
		requireHolds(t, fs.Local(dir), name, []byte(text))
	}
	require.NoError(t, saveStep(t, openSaver(t, fsys, checkpoint.Options{}), 9, 10))
	require.EqualValues(t, 9, loadStep(t, fsys, 10))
}

func TestTreeUploadedWithThePlainSDK(t *testing.T) {
	r, dir := newRoot(t), t.TempDir()
	files, client := saveAwkwardNames(t, fs.Local(dir)), r.sdk(t)
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		_, err = client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: &r.Host, Key: r.key(path[len(dir)+1:]), Body: bytes.NewReader(data)})
		return err
	}))
	requireRestores(t, r.openRetrying(t), files)
}

func TestTreeDownloadedWithThePlainSDK(t *testing.T) {
	r, dir := newRoot(t), t.TempDir()
	files, client := saveAwkwardNames(t, r.openRetrying(t)), r.sdk(t)
	// The hidden bookkeeping is left behind.
	listed, err := client.ListObjectsV2(t.Context(), &s3.ListObjectsV2Input{Bucket: &r.Host, Prefix: r.key("ckpt-")})
	require.NoError(t, err)
	for _, object := range listed.Contents {
		out, err := client.GetObject(t.Context(), &s3.GetObjectInput{Bucket: &r.Host, Key: object.Key})
		require.NoError(t, err)
		data, err := io.ReadAll(out.Body)
		require.NoError(t, errors.Join(err, out.Body.Close()))
		path := filepath.Join(dir, strings.TrimPrefix(*object.Key, *r.key("")))
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, data, 0o666)))
	}
	requireRestores(t, fs.Local(dir), files)
}

func TestCheckpointsOnAnOwnScheme(t *testing.T) {
	fsys := openSite(t)
	requireRestores(t, fsys, saveAwkwardNames(t, fsys))
}

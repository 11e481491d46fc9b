package blob_test

import (
	"context"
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

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
	cdk "gocloud.dev/blob"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

// The portable path meets a real server only here.
func TestPortableConformanceOnS3(t *testing.T) {
	fstest.TestFS(t, func(t *testing.T) fs.FS { return newRoot(t).openPortable(t) })
}

func TestS3PathIsThePrefix(t *testing.T) {
	r := newRoot(t)
	slashed := r
	slashed.Path = "//./" + r.Path + "//"
	require.NoError(t, fs.WriteFile(t.Context(), slashed.open(t), "a/b", []byte("x")))
	_, err := r.sdk(t).HeadObject(t.Context(), &s3.HeadObjectInput{Bucket: &r.Host, Key: r.key("a/b")})
	require.NoError(t, err)
	require.Equal(t, "s3://"+r.Host+"/"+strings.Trim(r.Path, "/"), slashed.open(t).String())

	neighbour := r
	neighbour.Path = r.Path[:len(r.Path)-1]
	require.NoError(t, neighbour.open(t).Remove(t.Context(), "."))
	requireHolds(t, r.open(t), "a/b", []byte("x"))
}

func TestS3EndpointThatIsAnAddressImpliesPathStyle(t *testing.T) {
	r := newRoot(t)
	query := r.Query()
	query.Del("use_path_style")
	r.RawQuery = query.Encode()
	require.NoError(t, fs.Touch(t.Context(), r.open(t), "f"))
}

func TestS3BucketOpenedByTheCaller(t *testing.T) {
	r := newRoot(t)
	bucket, err := cdk.OpenBucket(t.Context(), r.with("prefix", *r.key("sub/")).String())
	require.NoError(t, err)
	fsys, err := blob.New(t.Context(), bucket, "mine", blob.Options{})
	require.NoError(t, err)
	defer fsys.Close()
	require.NoError(t, fs.WriteFile(t.Context(), fsys, "f", []byte("x")))
	requireHolds(t, r.open(t), "sub/f", []byte("x"))
}

func TestS3NamesAreKeys(t *testing.T) {
	r := newRoot(t)
	fsys, client := r.open(t), r.sdk(t)
	for _, name := range []string{"a b", "a+b", "100%", "%41", "a&b<c>", "q?x=1#f", "__0x2f__", "end..", "模型", "a:b"} {
		require.NoError(t, fs.WriteFile(t.Context(), fsys, name+"/"+name, []byte(name)))
		require.NoError(t, fs.Touch(t.Context(), fsys, name+"/~"))
		_, err := client.HeadObject(t.Context(), &s3.HeadObjectInput{Bucket: &r.Host, Key: r.key(name + "/" + name)})
		require.NoError(t, err, "other tools must see %q", name)
		_, files, err := fs.ListNames(t.Context(), fsys, name)
		require.NoError(t, err)
		require.ElementsMatch(t, []string{name, "~"}, files)
		require.NoError(t, fsys.Remove(t.Context(), name))
	}
	entries, err := fsys.List(t.Context(), ".")
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestS3FolderMarkersAreNotFiles(t *testing.T) {
	r := newRoot(t)
	_, err := r.sdk(t).PutObject(t.Context(), &s3.PutObjectInput{Bucket: &r.Host, Key: r.key("d/")})
	require.NoError(t, err)
	fsys := r.open(t)
	require.NoError(t, fs.Touch(t.Context(), fsys, "d/f"))
	entries, err := fsys.List(t.Context(), "d")
	require.NoError(t, err)
	require.Equal(t, []fs.Entry{{Name: "f"}}, entries)
	require.NoError(t, fsys.Remove(t.Context(), "d"))
	_, err = fsys.Stat(t.Context(), "d")
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestS3ListsAndDeletesPastOnePage(t *testing.T) {
	const count = 1100
	r := newRoot(t)
	fsys := r.open(t)
	var want []fs.Entry
	var group errgroup.Group
	group.SetLimit(8)
	for i := range count {
		entry := fs.Entry{Name: fmt.Sprintf("%04d", i), IsDir: i%3 == 0}
		want = append(want, entry)
		name := "d/" + entry.Name
		if entry.IsDir {
			name += "/f"
		}
		group.Go(func() error { return fs.WriteFile(t.Context(), fsys, name, nil) })
	}
	require.NoError(t, group.Wait())
	for _, fsys := range []fs.FS{fsys, r.openPortable(t)} {
		got, err := fsys.List(t.Context(), "d")
		require.NoError(t, err)
		require.Equal(t, want, got)
	}

	proxied, proxy := r.viaHTTP(t)
	proxy.SetWhen(func(r *http.Request) bool { return r.URL.Query().Has("continuation-token") }, faultproxy.Unavailable)
	got, err := proxied.open(t).List(t.Context(), "d")
	require.Error(t, err, "a first page is not a listing")
	require.Empty(t, got)

	requests := proxy.SetWhen(anyRequest, faultproxy.Pass)
	require.NoError(t, proxied.open(t).Remove(t.Context(), "d"))
	require.LessOrEqual(t, requests.Load(), int64(5))
	_, err = fsys.Stat(t.Context(), "d")
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestS3LeavesNoUploadBehind(t *testing.T) {
	r := newRoot(t)
	proxied, proxy := r.viaHTTP(t)
	fsys := proxied.open(t)
	for name, match := range map[string]func(*http.Request) bool{
		"begin": func(r *http.Request) bool { return r.URL.Query().Has("uploads") },
		"part":  func(r *http.Request) bool { return r.URL.Query().Get("partNumber") == "3" },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		proxy.SetWhen(match, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			reply := httptest.NewRecorder()
			server.ServeHTTP(reply, r)
			cancel()
			faultproxy.Reply(reply.Code, reply.Body.String())(w, r, nil)
		})
		require.ErrorIs(t, stream(ctx, fsys, name, noise(multipart)), context.Canceled)
		r.requireNoUploads(t, name)
	}

	proxy.Set(faultproxy.Pass)
	require.Panics(t, func() {
		_ = fsys.Create(t.Context(), "panic", 0, func(w io.Writer) error { panic(writing(noise(multipart))(w)) })
	})
	r.requireNoUploads(t, "panic")

	proxy.SetWhen(isPart, faultproxy.Reply(http.StatusForbidden, "<Error><Code>AccessDenied</Code></Error>"))
	err := fsys.Create(t.Context(), "ignored", 0, func(w io.Writer) error {
		_, _ = w.Write(noise(multipart))
		return nil
	})
	require.ErrorIs(t, err, iofs.ErrPermission)
	r.requireNoUploads(t, "ignored")

	entries, err := fsys.List(t.Context(), ".")
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestS3PartsOverlapWithinABudget(t *testing.T) {
	const atOnce = 12 // of 8 MiB: ten shared, and one for each writer
	proxied, proxy := newRoot(t).viaHTTP(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var waiting, written atomic.Int64
	proxy.SetWhen(isPart, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		if waiting.Add(1) == atOnce {
			cancel()
		}
		<-r.Context().Done()
	})
	fsys, megabyte := proxied.open(t), make([]byte, 1<<20)
	var writers errgroup.Group
	for _, name := range []string{"a", "b"} {
		writers.Go(func() error {
			return fsys.Create(ctx, name, 0, func(w io.Writer) error {
				for {
					if _, err := w.Write(megabyte); err != nil {
						return err
					}
					written.Add(1)
				}
			})
		})
	}
	require.ErrorIs(t, writers.Wait(), context.Canceled)
	require.LessOrEqual(t, written.Load(), int64(atOnce*8))
}

func TestS3HugeHintMakesLargeParts(t *testing.T) {
	const hint = 200 << 30 // parts of 24 MiB, more than is held in memory
	proxied, proxy := newRoot(t).viaHTTP(t)
	fsys, data, spool := proxied.open(t), noise(25<<20), t.TempDir()
	parts := proxy.SetWhen(isPart, faultproxy.Pass)
	t.Setenv("TMPDIR", spool)
	require.NoError(t, fsys.Create(t.Context(), "huge", hint, writing(data)))
	require.EqualValues(t, 2, parts.Load())
	requireHolds(t, fsys, "huge", data)
	left, err := os.ReadDir(spool)
	require.NoError(t, err)
	require.Empty(t, left)

	t.Setenv("TMPDIR", filepath.Join(spool, "missing"))
	require.NoError(t, fsys.Create(t.Context(), "usual", 70<<30, writing(data)))
	err = fsys.Create(t.Context(), "no room", hint, writing(data))
	require.ErrorContains(t, err, "buffer a large part")
	require.NotErrorIs(t, err, fs.ErrNotExist)
}

func TestS3SettingsReachTheServer(t *testing.T) {
	proxied, proxy := newRoot(t).viaHTTP(t)
	checksums := proxy.SetWhen(func(r *http.Request) bool { return r.Header.Get("X-Amz-Checksum-Crc32") != "" }, faultproxy.Pass)
	require.NoError(t, stream(t.Context(), proxied.with("request_checksum_calculation", "when_required").open(t), "plain", noise(multipart)))
	require.Zero(t, checksums.Load())
	require.NoError(t, stream(t.Context(), proxied.open(t), "summed", noise(multipart)))
	require.EqualValues(t, 3, checksums.Load())

	// The test server has no key service, so it can only be seen to be asked.
	encrypted := proxy.SetWhen(func(r *http.Request) bool {
		return r.Header.Get("X-Amz-Server-Side-Encryption") == "aws:kms" && r.Header.Get("X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id") == "k1"
	}, faultproxy.Reply(http.StatusBadRequest, ""))
	fsys := proxied.with("ssetype", "aws:kms").with("kmskeyid", "k1").open(t)
	require.Error(t, fs.WriteFile(t.Context(), fsys, "small", nil))
	require.Error(t, stream(t.Context(), fsys, "large", noise(multipart)))
	require.EqualValues(t, 2, encrypted.Load())
}

func (r root) requireNoUploads(t *testing.T, name string) {
	t.Helper()
	require.Zero(t, r.countUploads(t, name), name)
}

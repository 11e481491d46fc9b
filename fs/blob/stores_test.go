package blob_test

import (
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"log"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/storehint"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

func TestConformance(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		fstest.TestFS(t, func(t *testing.T) fs.FS { return s.newRoot(t).openRetrying(t) })
	})
}

func TestRangesAtTheEdges(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		require.NoError(t, fs.Touch(t.Context(), r.open(t), "empty"))
		require.NoError(t, fs.WriteFile(t.Context(), r.open(t), "abc", []byte("abc")))
		drivers := []fs.FS{r.open(t)}
		if r.Scheme == "s3" {
			drivers = append(drivers, r.openPortable(t))
		}
		for _, fsys := range drivers {
			for _, c := range []struct {
				name           string
				offset, length int64
				want           string
			}{{"empty", 0, 0, ""}, {"empty", 0, 9, ""}, {"empty", 1, -1, ""}, {"abc", 1, 0, ""}, {"abc", 3, 0, ""}, {"abc", 1, math.MaxInt64, "bc"}} {
				reader, err := fsys.Open(t.Context(), c.name, c.offset, c.length)
				require.NoError(t, err, c)
				got, err := io.ReadAll(reader)
				require.NoError(t, errors.Join(err, reader.Close()), c)
				require.Equal(t, c.want, string(got), c)
			}
			_, err := fsys.Open(t.Context(), "none", 0, 0)
			require.ErrorIs(t, err, fs.ErrNotExist)
		}
	})
}

func TestMultipartCreateIsExclusive(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		fsys := r.openRetrying(t)
		errs := make([]error, 3)
		var rivals sync.WaitGroup
		for i := range errs {
			rivals.Go(func() { errs[i] = stream(t.Context(), fsys, "f", noise(multipart+i)) })
		}
		rivals.Wait()
		winners := 0
		for i, err := range errs {
			if err == nil {
				winners++
				requireHolds(t, fsys, "f", noise(multipart+i))
			} else {
				require.ErrorIs(t, err, fs.ErrExist)
			}
		}
		require.Equal(t, 1, winners)
		if r.Scheme == "s3" {
			r.requireNoUploads(t, "f")
		}
	})
}

func TestCreatesDoNotWaitForOneAnother(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		const writers = 24 // more than there are shared parts
		fsys := s.newRoot(t).open(t)
		var started sync.WaitGroup
		started.Add(writers)
		var group errgroup.Group
		for i := range writers {
			group.Go(func() error {
				return fsys.Create(t.Context(), fmt.Sprint(i), 0, func(w io.Writer) error {
					_, err := w.Write([]byte("x"))
					started.Done()
					started.Wait()
					return err
				})
			})
		}
		require.NoError(t, group.Wait())
	})
}

func TestPrintsNothing(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		output, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
		require.NoError(t, err)
		stdout, stderr := os.Stdout, os.Stderr
		os.Stdout, os.Stderr = output, output
		log.SetOutput(output)
		defer func() { os.Stdout, os.Stderr = stdout, stderr; log.SetOutput(stderr); output.Close() }()

		fsys := r.open(t)
		require.NoError(t, stream(t.Context(), fsys, "f", noise(multipart)))
		require.ErrorIs(t, stream(t.Context(), fsys, "f", noise(multipart)), fs.ErrExist)
		requireHolds(t, fsys, "f", noise(multipart))
		reader, err := fsys.Open(t.Context(), "f", 5, 10)
		require.NoError(t, err)
		require.NoError(t, reader.Close())
		printed, err := os.ReadFile(output.Name())
		require.NoError(t, err)
		require.Empty(t, string(printed))
	})
}

func TestListingsGoPastOnePage(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		fsys := s.newRoot(t).open(t)
		want := []string{"d%/1", "d%/2", "d%/3/a", "d%/3/b", "d%/4"}
		for _, name := range want {
			require.NoError(t, fs.Touch(t.Context(), fsys, name))
		}
		got, err := blob.KeysInPages(t.Context(), fsys, "d%/", 2)
		require.NoError(t, err)
		require.Equal(t, want, got)
	})
}

func TestPollThatMissesIsOneRequest(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		proxied, proxy := s.newRoot(t).viaHTTP(t)
		fsys, polling := proxied.openRetrying(t), storehint.WithPoll(t.Context())
		requests := proxy.SetWhen(anyRequest, faultproxy.Pass)
		_, err := fs.ReadFile(polling, fsys, "launch%2F1/f")
		require.ErrorIs(t, err, fs.ErrNotExist)
		require.EqualValues(t, 1, requests.Load())

		require.NoError(t, fs.Touch(t.Context(), fsys, "launch%2F1/f"))
		_, err = fs.ReadFile(polling, fsys, "launch%2F1/f")
		require.NoError(t, err)

		proxy.Set(faultproxy.Reply(http.StatusForbidden, ""))
		_, err = fs.ReadFile(polling, fsys, "launch%2F1/f")
		require.ErrorIs(t, err, iofs.ErrPermission)
		require.Equal(t, map[string]int{"s3": 5500, "gs": 5000, "azblob": 500}[proxied.Scheme], fs.ReadRate(fsys))
	})
}

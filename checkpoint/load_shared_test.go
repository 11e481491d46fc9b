package checkpoint_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// replicated is state that rank 0 saves, and that all ranks load in one request.
type replicated struct {
	data       []byte
	beforeRead func()
}

func (r *replicated) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot := &checkpoint.Snapshot{Kind: "replicated"}
	if req.Rank == 0 {
		snapshot.Files = []checkpoint.File{textFile("weights", string(r.data))}
	}
	return snapshot, nil
}

func (r *replicated) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	r.beforeRead()
	stream := src.Shares[0].Files[0].Open(ctx, 0, -1)
	defer stream.Close()
	data, err := io.ReadAll(stream)
	return &checkpoint.Staged{Apply: func() { r.data = data }}, err
}

// A host is four ranks with one cache folder, and a store that holds replicated state.
type host struct {
	t       *testing.T
	bucket  *memfs.Bucket
	cache   string
	weights []byte
	fetches atomic.Int64
	// onFetch may delay or fail a rank's request for the weights.
	onFetch    func(rank int) error
	beforeRead func(rank int)
}

func onOneHost(t *testing.T, savedBy int, test func(h *host)) {
	synctest.Test(t, func(t *testing.T) {
		h := &host{t: t, bucket: memfs.NewBucket(), cache: t.TempDir(), weights: make([]byte, 3<<19)}
		h.onFetch, h.beforeRead = func(int) error { return nil }, func(int) {}
		_, _ = rand.NewChaCha8([32]byte{}).Read(h.weights) // never fails
		j := launch(t, h.bucket, "first", savedBy, checkpoint.Options{})
		require.NoError(t, errors.Join(eachRank(savedBy, func(rank int) error {
			_, err := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: &replicated{data: h.weights}})
			return err
		})...))
		test(h)
		require.Empty(t, h.glob("fetched-*"))
	})
}

func (h *host) glob(pattern string) []string {
	names, err := filepath.Glob(filepath.Join(h.cache, "*", pattern))
	assert.NoError(h.t, err)
	return names
}

func (h *host) start() job {
	views := make([]fs.FS, 4)
	for rank := range views {
		views[rank] = fstest.Intercept(h.bucket, func(_ context.Context, call fstest.Call) error {
			if call.Op != "Open" || call.Phase != fstest.Before || path.Base(call.Name) != "weights" {
				return nil
			}
			h.fetches.Add(1)
			time.Sleep(requestTime)
			return h.onFetch(rank)
		})
	}
	return startRanks(h.t, checkpoint.Options{CacheDir: h.cache}, views...)
}

func (h *host) load() error {
	j := h.start()
	return errors.Join(eachRank(len(j), func(rank int) error {
		state := &replicated{beforeRead: func() { h.beforeRead(rank) }}
		_, err := j[rank].LoadCheckpoint(h.t.Context(), checkpoint.Part{Name: "model", State: state})
		if err == nil && !bytes.Equal(h.weights, state.data) {
			return errors.New("the wrong bytes were loaded")
		}
		return err
	})...)
}

// leadWith makes the other ranks read a second after first does, and after then.
func (h *host) leadWith(first int, then func()) {
	h.beforeRead = func(rank int) {
		if rank != first {
			time.Sleep(time.Second)
			return
		}
		time.AfterFunc(time.Second/2, then)
	}
}

func TestRanksOfAHostFetchOnce(t *testing.T) {
	// On the same number of ranks, rank 0 reads its own file directly.
	for savedBy, want := range map[int]int64{1: 1, 3: 1, 4: 2} {
		onOneHost(t, savedBy, func(h *host) {
			require.NoError(h.t, h.load())
			require.Equal(h.t, want, h.fetches.Load(), "saved by %d ranks", savedBy)
		})
	}
}

func TestBadSharedFetchIsNotDamage(t *testing.T) {
	for name, spoil := range map[string]func(name string) error{
		"wrong":     func(name string) error { return os.WriteFile(name, make([]byte, 3<<19), 0o666) },
		"cut short": func(name string) error { return os.Truncate(name, 100) },
		"removed":   os.Remove,
		"unusable":  func(name string) error { return errors.Join(os.Remove(name), os.Mkdir(name, 0o777)) },
	} {
		t.Run(name, func(t *testing.T) {
			onOneHost(t, 1, func(h *host) {
				h.leadWith(2, func() {
					if names := h.glob("fetched-*/*"); assert.Len(h.t, names, 1) {
						assert.NoError(h.t, spoil(names[0]))
					}
				})
				require.NoError(h.t, h.load())
				require.Greater(h.t, h.fetches.Load(), int64(1))
			})
		})
	}
}

func TestSharedFetchHidesNoDamage(t *testing.T) {
	onOneHost(t, 1, func(h *host) {
		rewrite(h.t, h.bucket, "ckpt-00000001/model/weights", flip)
		require.ErrorIs(h.t, h.load(), checkpoint.ErrCorrupt)
	})
}

func TestOutageInASharedFetchIsWaitedOutOnce(t *testing.T) {
	onOneHost(t, 1, func(h *host) {
		h.onFetch = func(int) error { return fs.Transient(errUnplugged) }
		err := h.load()
		require.ErrorIs(h.t, err, errUnplugged)
		require.NotErrorIs(h.t, err, checkpoint.ErrCorrupt)
		require.EqualValues(h.t, 4, h.fetches.Load())
	})
}

func TestRanksDoNotWaitLongForAStalledFetch(t *testing.T) {
	onOneHost(t, 1, func(h *host) {
		h.leadWith(2, func() {})
		h.onFetch = func(rank int) error {
			if rank == 2 {
				time.Sleep(30 * time.Second)
			}
			return nil
		}
		require.NoError(h.t, h.load())
		require.EqualValues(h.t, 4, h.fetches.Load())
	})
}

func TestOpenFreesTheFetchesOfAKilledLoad(t *testing.T) {
	onOneHost(t, 1, func(h *host) {
		h.start().kill()
		rootDir := filepath.Dir(h.glob("rank-00000")[0])
		require.NoError(h.t, fs.Touch(h.t.Context(), fs.Local(rootDir), "fetched-by-the-killed/range"))
		h.start()
	})
}

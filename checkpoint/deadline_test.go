package checkpoint_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestFailedSaveTakesOneRetryTimeout(t *testing.T) {
	const timeout = time.Minute
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for ranks, stride := range map[int]int64{1: 2, 2: 4} {
			for n, struck := int64(1), true; struck; n += stride {
				synctest.Test(t, func(t *testing.T) {
					view, unplugged := pluggable(newFS())
					var callsLeft atomic.Int64
					view = fs.Retry(withCountdown(view, &callsLeft, func() { unplugged.Store(true) }), fs.RetryOptions{Timeout: timeout})
					j := startRanks(t, keepLast(1), slices.Repeat([]fs.FS{view}, ranks)...)
					j.mustSave(t, 1)
					callsLeft.Store(n)
					took := timeTaken(func() { j.save(t.Context(), 2) })
					require.Less(t, took, timeout+10*time.Second, "%d ranks, outage from call %d", ranks, n)
					struck = unplugged.Load()
				})
			}
		}
	})
}

func TestDeadlineBoundsASaveOrLoadWhereverTheStoreFallsSilent(t *testing.T) {
	const deadline = 10 * time.Second
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for ranks, stride := range map[int]int64{1: 3, 2: 17} {
			for n, struck := int64(1), true; struck; n += stride {
				synctest.Test(t, func(t *testing.T) {
					var callsLeft atomic.Int64
					callsLeft.Store(1 << 40)
					view, _ := holdAt(newFS(), func(fstest.Call) bool { return callsLeft.Add(-1) <= 0 })
					j := startRanks(t, keepLast(1), slices.Repeat([]fs.FS{view}, ranks)...)
					j.mustSave(t, 1)
					callsLeft.Store(n)
					ctx, cancel := context.WithTimeout(t.Context(), deadline)
					defer cancel()
					require.LessOrEqual(t, timeTaken(func() { j.save(ctx, 2) }), deadline+time.Second, "save, call %d", n)

					ctx, cancel = context.WithTimeout(t.Context(), deadline)
					defer cancel()
					require.LessOrEqual(t, timeTaken(func() {
						eachRank(ranks, func(rank int) error {
							_, err := j[rank].LoadCheckpoint(ctx, j[rank].part())
							return err
						})
					}), deadline+time.Second, "load, call %d", n)
					struck = callsLeft.Load() <= 0
				})
			}
		}
	})
}

func TestDeadlineBoundsTheWaitForAnotherSave(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.CacheSize = 1
		slow, gate := holdAt(fsys, writesData)
		tr := startAlone(t, slow, options)
		wait := inBackground(func() (checkpoint.Info, error) { return tr.save(t.Context(), 1) })
		synctest.Wait()
		var other counter
		for name, call := range map[string]func(context.Context) error{
			"Flush": tr.Flush,
			"SaveCheckpoint": func(ctx context.Context) error {
				_, err := tr.SaveCheckpoint(ctx, trainstatus.Status{}, other.part())
				return err
			},
			"SaveCheckpointAsync": func(ctx context.Context) error {
				_, err := tr.SaveCheckpointAsync(ctx, trainstatus.Status{}, other.part())
				return err
			},
			"LoadCheckpoint": func(ctx context.Context) error {
				_, err := tr.LoadCheckpoint(ctx, other.part())
				return err
			},
		} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			require.Equal(t, time.Second, timeTaken(func() { require.ErrorIs(t, call(ctx), context.DeadlineExceeded, name) }), name)
			cancel()
		}
		close(gate.opened)
		_, err := wait()
		require.NoError(t, errors.Join(err, tr.Flush(t.Context())))
		require.Equal(t, []int64{1}, loadableSteps(t, fsys))
	})
}

func TestRetriesAreLogged(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		var log logbook
		options.Logger = log.logger()
		view, unplugged := pluggable(fsys)
		view = fs.Retry(view, fs.RetryOptions{})
		requireLogged := func(name string, call func() error) {
			unplugged.Store(true)
			time.AfterFunc(time.Second, func() { unplugged.Store(false) })
			require.NoError(t, call(), name)
			require.Contains(t, log.take(), "msg=retrying", name)
		}
		var j job
		requireLogged("Open", func() error { j = startRanks(t, options, view); return nil })
		requireLogged("save", func() error { return j.saveAndUpload(t.Context(), 1, false) })
		requireLogged("async save", func() error { return j.saveAndUpload(t.Context(), 2, true) })
		requireLogged("load", func() error { j.mustLoad(t, 2, 0); return nil })

		store := checkpoint.Store{FS: view, Logger: options.Logger}
		requireLogged("List", func() error { _, err := store.List(t.Context()); return err })
		requireLogged("Load", func() error { _, err := store.Load(t.Context(), 1); return err })
		requireLogged("Verify", func() error { _, err := store.Verify(t.Context(), 1); return err })
		requireLogged("Pin", func() error { return store.Pin(t.Context(), 1) })
		requireLogged("CopyTo", func() error { _, err := store.CopyTo(t.Context(), memfs.NewDisk()); return err })
	})
}

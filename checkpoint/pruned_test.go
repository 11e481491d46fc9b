package checkpoint_test

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
)

// pruneAtEveryCall runs read on a store with steps 1 and 2, a delta, once for each of
// its calls. At that call a writer replaces both with step 3.
func pruneAtEveryCall(t *testing.T, read func(t *testing.T, store checkpoint.Store)) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for n, struck := int64(1), true; struck; n++ {
			fsys := newFS()
			tr := mustOpen(t, fsys, checkpoint.Options{Deltas: true, MaxChain: 1, Keep: checkpoint.Policy{Last: 1}})
			tr.mustSave(t, 1, 2)
			var callsLeft atomic.Int64
			callsLeft.Store(n)
			read(t, checkpoint.Store{FS: withCountdown(fsys, &callsLeft, func() { tr.mustSave(t, 3) })})
			struck = callsLeft.Load() <= 0
		}
	})
}

func TestReadStartsAgainAfterAPrune(t *testing.T) {
	for _, number := range []int64{checkpoint.Newest, 2} {
		pruneAtEveryCall(t, func(t *testing.T, store checkpoint.Store) {
			err := store.Read(t.Context(), number, func(c *checkpoint.Checkpoint) error {
				_, err := new(counter).Restore(t.Context(), c.Source("counter"))
				return err
			})
			if number == checkpoint.Newest || !errors.Is(err, checkpoint.ErrNoCheckpoint) {
				require.NoError(t, err)
			}
		})
	}
}

func TestVerifyFindsNoDamageInAPrune(t *testing.T) {
	for _, number := range []int64{checkpoint.Newest, 2} {
		pruneAtEveryCall(t, func(t *testing.T, store checkpoint.Store) {
			damage, err := store.Verify(t.Context(), number)
			require.Empty(t, damage)
			if number == checkpoint.Newest || !errors.Is(err, checkpoint.ErrNoCheckpoint) {
				require.NoError(t, err)
			}
		})
	}
}

func TestCopyGoesOnToWhatReplacedTheNewest(t *testing.T) {
	for _, numbers := range [][]int64{nil, {checkpoint.Newest}, {2}} {
		pruneAtEveryCall(t, func(t *testing.T, store checkpoint.Store) {
			destination := memfs.NewBucket()
			_, err := store.CopyTo(t.Context(), destination, numbers...)
			if slices.Contains(numbers, 2) && errors.Is(err, checkpoint.ErrNoCheckpoint) {
				return
			}
			require.NoError(t, err, "numbers %v", numbers)
			require.GreaterOrEqual(t, loadStep(t, destination), int64(2), "numbers %v", numbers)
		})
	}
}

func TestNoTwoSavesHideAllCheckpointsFromALoad(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		// loadBesideSaves has a writer replace the only checkpoint at two of the load's calls.
		loadBesideSaves := func(first, gap int64) {
			fsys := newFS()
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1)
			mustOpen(t, fsys, checkpoint.Options{}) // leaves a sealed number on top
			tr := mustOpen(t, fsys, keepLast(1))
			var saving sync.Mutex // a load reads several files at once
			save := func() {
				saving.Lock()
				defer saving.Unlock()
				tr.mustSave(t, tr.value+1)
			}
			var toFirst, toSecond atomic.Int64
			toFirst.Store(first)
			toSecond.Store(first + gap)
			_, err := load(t.Context(), withCountdown(withCountdown(fsys, &toFirst, save), &toSecond, save), checkpoint.Newest)
			require.NoError(t, err, "saves at calls %d and %d", first, first+gap)
		}
		for first := int64(1); first <= 20; first++ {
			for gap := int64(1); gap <= 20; gap++ {
				loadBesideSaves(first, gap)
			}
		}
	})
}

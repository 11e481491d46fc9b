package tensor_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func saveScopes(tb testing.TB, fsys fs.FS, options checkpoint.Options, scopes []*tensor.Scope) []error {
	errs := make([]error, len(scopes))
	var ranks sync.WaitGroup
	for rank, scope := range scopes {
		options := options
		options.Ranks = checkpoint.Ranks{Rank: rank, WorldSize: len(scopes), Launch: "first"}
		ranks.Go(func() {
			saver, err := checkpoint.Open(tb.Context(), fsys, options)
			if err == nil {
				_, err = saver.SaveCheckpoint(tb.Context(), trainstatus.Status{}, model(scope))
				_ = saver.Close() // the save itself must fail
			}
			errs[rank] = err
		})
	}
	ranks.Wait()
	return errs
}

// pipeline returns two stages of two ranks. Each stage has so many tensors of its own that
// their shards are summarized, and both have "tied".
func pipeline(t *testing.T) []*tensor.Scope {
	scopes := make([]*tensor.Scope, 4)
	for rank := range scopes {
		scopes[rank] = new(tensor.Scope)
		half := tensor.Shard{Whole: []int64{2}, Offset: []int64{int64(rank % 2)}}
		err := scopes[rank].AddShard("tied", tensor.Of([]uint8{uint8(7 + rank%2)}, 1), half)
		for i := range 5001 {
			err = errors.Join(err, scopes[rank].AddShard(fmt.Sprint(rank/2, ".", i), tensor.Of([]uint8{uint8(i + rank)}, 1), half))
		}
		require.NoError(t, err)
	}
	return scopes
}

func TestManyShardsInSeveralLayouts(t *testing.T) {
	for _, options := range []checkpoint.Options{{}, {CacheDir: t.TempDir()}} {
		synctest.Test(t, func(t *testing.T) {
			bucket := memfs.NewBucket()
			require.NoError(t, errors.Join(saveScopes(t, bucket, options, pipeline(t))...))
			manifest, err := bucket.Stat(t.Context(), "ckpt-00000001/manifest.json")
			require.NoError(t, err)
			require.Less(t, manifest.Size, int64(8<<10))

			require.Len(t, catalog(t, bucket), 1+2*5001)
			whole := &tensor.Scope{AllowExtra: true}
			want := map[string][]byte{"tied": {7, 8}, "0.10": {10, 11}, "1.20": {22, 23}}
			for name := range want {
				require.NoError(t, whole.Add(name, tensor.New(tensor.U8, 2)))
			}
			require.NoError(t, load(t, bucket, whole))
			for name, values := range want {
				require.Equal(t, values, whole.Get(name).Bytes())
			}
		})
	}
}

func TestManyShardsMustMakeAWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		scopes := pipeline(t)
		scopes[3].Get("tied").Bytes()[0]++
		for _, err := range saveScopes(t, memfs.NewBucket(), checkpoint.Options{}, scopes) {
			require.ErrorContains(t, err, `ranks 1 and 3 have different values in "tied"`)
		}
	})
}

func TestLittleSharedDataGoesToFewRanks(t *testing.T) {
	scope := new(tensor.Scope)
	for i := range 100 {
		require.NoError(t, scope.Add(fmt.Sprint("step", i), tensor.New(tensor.F32)))
	}
	files := 0
	for rank := range 100 {
		snapshot, err := scope.Capture(t.Context(), checkpoint.CaptureRequest{Rank: rank, WorldSize: 100})
		require.NoError(t, err)
		files += len(snapshot.Files)
	}
	require.Equal(t, 8, files)
}

// BenchmarkPlanReshard plans to read one tensor whole. The time for each shard should not
// grow with their number.
func BenchmarkPlanReshard(b *testing.B) {
	for _, ranks := range []int64{256, 4096} {
		b.Run(fmt.Sprint("shards=", ranks), func(b *testing.B) {
			bucket, scopes := memfs.NewBucket(), make([]*tensor.Scope, ranks)
			for rank := range ranks {
				scopes[rank] = new(tensor.Scope)
				require.NoError(b, scopes[rank].AddShard("w", tensor.New(tensor.U8, 1, 8), tensor.Shard{Whole: []int64{ranks, 8}, Offset: []int64{rank, 0}}))
			}
			require.NoError(b, errors.Join(saveScopes(b, bucket, checkpoint.Options{}, scopes)...))
			c, err := checkpoint.Store{FS: bucket}.Inspect(b.Context(), 1)
			require.NoError(b, err)
			whole := &tensor.Scope{InPlace: true} // so that Restore only plans
			require.NoError(b, whole.Add("w", tensor.New(tensor.U8, ranks, 8)))
			for b.Loop() {
				_, err := whole.Restore(b.Context(), c.Source("model"))
				require.NoError(b, err)
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(int64(b.N)*ranks), "µs/shard")
		})
	}
}

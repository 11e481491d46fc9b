package tensor_test

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/tensor"
)

// A slab is one rank's shard of a vector. Its elements are their own indexes, plus bias.
type slab struct {
	offset, length int64
	bias           uint8
}

func saveSlabs(t *testing.T, fsys fs.FS, options checkpoint.Options, whole int64, slabs []slab) []error {
	scopes := make([]*tensor.Scope, len(slabs))
	for rank, s := range slabs {
		values := make([]uint8, s.length)
		for i := range values {
			values[i] = uint8(s.offset) + uint8(i) + s.bias
		}
		scope := new(tensor.Scope)
		require.NoError(t, scope.AddShard("w", tensor.Of(values, s.length), tensor.Shard{Whole: []int64{whole}, Offset: []int64{s.offset}}))
		scopes[rank] = scope
	}
	return saveScopes(t, fsys, options, scopes)
}

func TestShardsMustMakeAWhole(t *testing.T) {
	for name, test := range map[string]struct {
		slabs   []slab
		refusal string
	}{
		"halves":               {[]slab{{0, 2, 0}, {2, 2, 0}}, ""},
		"replicas":             {[]slab{{0, 2, 0}, {2, 2, 0}, {0, 2, 0}}, ""},
		"empty shards":         {[]slab{{0, 0, 0}, {0, 4, 0}, {4, 0, 0}, {1, 0, 0}}, ""},
		"the same offset":      {[]slab{{0, 2, 0}, {0, 2, 2}}, "different values"},
		"only replicas":        {[]slab{{0, 2, 0}, {0, 2, 0}}, "cover at most 2 of the 4"},
		"replicas that differ": {[]slab{{0, 2, 0}, {2, 2, 0}, {2, 2, 1}}, "ranks 1 and 2 have different values"},
		"a gap":                {[]slab{{0, 1, 0}, {2, 2, 0}}, "cover at most 3 of the 4"},
		"a lone half":          {[]slab{{0, 2, 0}}, "cover at most 2 of the 4"},
		"an overlap":           {[]slab{{0, 3, 0}, {2, 2, 0}}, "overlap"},
		"an overlap and a gap": {[]slab{{0, 2, 0}, {1, 2, 0}}, "overlap"},
		"only empty shards":    {[]slab{{0, 0, 0}, {4, 0, 0}}, "cover at most 0 of the 4"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, options := range []checkpoint.Options{{}, {CacheDir: t.TempDir()}} {
				synctest.Test(t, func(t *testing.T) {
					bucket := memfs.NewBucket()
					errs := saveSlabs(t, bucket, options, 4, test.slabs)
					scope, values := new(tensor.Scope), make([]uint8, 4)
					require.NoError(t, scope.Add("w", tensor.Of(values, 4)))
					if test.refusal == "" {
						require.NoError(t, errors.Join(errs...))
						require.NoError(t, load(t, bucket, scope))
						require.Equal(t, []uint8{0, 1, 2, 3}, values)
						return
					}
					for _, err := range errs {
						require.ErrorContains(t, err, test.refusal)
					}
					require.ErrorIs(t, load(t, bucket, scope), checkpoint.ErrNoCheckpoint)
				})
			}
		})
	}
}

// someColumns returns a rank's columns of a 2×4 matrix, whose elements are their own indexes times scale.
func someColumns(t *testing.T, scale uint8, at ...uint8) (*tensor.Scope, [][]uint8) {
	scope := new(tensor.Scope)
	var values [][]uint8
	for i, column := range at {
		values = append(values, []uint8{scale * column, scale * (4 + column)})
		require.NoError(t, scope.AddShard("w", tensor.Of(values[i], 2, 1), tensor.Shard{Whole: []int64{2, 4}, Offset: []int64{0, int64(column)}}))
	}
	return scope, values
}

func TestSeveralShardsOnOneRank(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		first, _ := someColumns(t, 1, 3, 0)
		second, _ := someColumns(t, 1, 1, 2, 0)
		require.NoError(t, errors.Join(saveScopes(t, bucket, checkpoint.Options{}, []*tensor.Scope{first, second})...))

		scope, values := someColumns(t, 0, 2, 3, 0, 1)
		require.NoError(t, load(t, bucket, scope))
		require.Equal(t, [][]uint8{{2, 6}, {3, 7}, {0, 4}, {1, 5}}, values)

		again := tensor.Shard{Whole: []int64{2, 4}, Offset: []int64{0, 3}}
		require.ErrorContains(t, scope.AddShard("w", tensor.New(tensor.U8, 2, 1), again), "with a shard at offset [0 3]")
		require.ErrorContains(t, scope.AddShard("w", tensor.New(tensor.I8, 1, 1), again), "as U8 [2 4]")
	})
}

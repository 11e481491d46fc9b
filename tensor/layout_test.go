package tensor

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

func TestLargeRaggedTensorsStartOnAPage(t *testing.T) {
	const layers = 40
	memory, err := mem.Map(minFileSize + 8) // never touched
	require.NoError(t, err)
	defer mem.Unmap(memory)
	var scope Scope
	for i := range layers {
		shard := Shard{Whole: []int64{int64(len(memory))}, Offset: []int64{0}}
		require.NoError(t, scope.AddShard(fmt.Sprint(i, ".bias"), New(F64, 3), Shard{Whole: []int64{3}, Offset: []int64{0}}))
		require.NoError(t, scope.AddShard(fmt.Sprint(i, ".mask"), New(U8, 3), Shard{Whole: []int64{3}, Offset: []int64{0}}))
		require.NoError(t, scope.AddShard(fmt.Sprint(i, ".weight"), Of(memory, int64(len(memory))), shard))
	}

	files, err := scope.planFiles(0, 1)
	require.NoError(t, err)
	require.Len(t, files, layers)
	for _, f := range files {
		for _, e := range f.entries {
			require.Zero(t, e.Offset%(safetensors.Bits(e.DType)/8), e.Name)
			require.True(t, e.Size < minFileSize || e.Offset%mem.PageSize == 0, e.Name)
		}
	}

	files, err = scope.planFiles(0, 1024)
	require.NoError(t, err)
	require.LessOrEqual(t, len(files), wantedFiles, "a large job's manifest does not grow")
}

package tensor_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/tensor"
)

func TestTemporariesLiveFromFirstToLastUse(t *testing.T) {
	var scope tensor.Scope
	require.NoError(t, scope.Add("w", tensor.New(tensor.F32, 1)))
	for _, name := range []string{"a", "b", "c"} {
		require.NoError(t, scope.AddTemporary(name, tensor.F32, 1))
	}
	var seen []string
	op := func(uses ...string) tensor.Op {
		return tensor.Op{Uses: uses, Run: func([]*tensor.Tensor) error {
			seen = append(seen, fmt.Sprint(scope.Alive()))
			return nil
		}}
	}
	require.NoError(t, scope.Run([]tensor.Op{op("a", "w"), op("b"), op("a", "c"), op("w")}, "c"))
	require.Equal(t, []string{"[a w]", "[a b w]", "[a c w]", "[c w]"}, seen)
	require.Equal(t, []string{"c", "w"}, scope.Alive())

	broken := errors.New("broken")
	fail := tensor.Op{Run: func([]*tensor.Tensor) error { return broken }}
	require.ErrorIs(t, scope.Run([]tensor.Op{op("a"), fail, op("a", "c")}), broken)
	require.Equal(t, []string{"w"}, scope.Alive())

	require.ErrorContains(t, scope.Run([]tensor.Op{op("typo")}), `"typo"`)
	require.ErrorContains(t, scope.Add("a", tensor.New(tensor.F32)), "exists")
	require.ErrorContains(t, scope.AddShard("s", tensor.New(tensor.F32, 3), tensor.Shard{Whole: []int64{4}, Offset: []int64{2}}), "does not fit")
}

func TestTypedAccessSharesMemory(t *testing.T) {
	values := []int16{1, 2}
	x := tensor.Of(values, 2, 1)
	tensor.Values[int16](x)[1] = 0x0304
	require.Equal(t, []int16{1, 0x0304}, values)
	require.Equal(t, []byte{1, 0, 4, 3}, x.Bytes())
	require.Panics(t, func() { tensor.Values[tensor.Float16](x) })
	require.Panics(t, func() { tensor.Of(values, 3) })
}

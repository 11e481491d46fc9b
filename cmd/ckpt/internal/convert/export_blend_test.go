package convert

import (
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func (ts tensors) checkpoint(t *testing.T) *checkpoint.Checkpoint {
	t.Helper()
	return newRoot(t, checkpoint.Options{}).save(t, trainstatus.Status{}, ts.part(t, "model"))
}

func averageOf(others ...*checkpoint.Checkpoint) ExportOptions {
	return ExportOptions{Blend: Blend{With: others}}
}

func TestAverageCoversTensorsOfAnyShapeAndType(t *testing.T) {
	scaled := func(factor float32) tensors {
		large := make([]float32, 7*601*1001) // a window of the average ends within one of its rows
		for i := range large {
			large[i] = factor * float32(i%9973)
		}
		return tensors{
			"a": vector(factor), "large": tensor.Of(large, 7, 601, 1001), "empty": tensor.New(tensor.F32, 0, 2),
			"double": tensor.Of([]float64{float64(factor)}), "half": tensor.Of([]tensor.BFloat16{0x4000 + tensor.BFloat16(factor)}, 1),
		}
	}
	first, last, want := scaled(1), scaled(5), scaled(3)
	first["count"], last["count"], want["count"] = tensor.Of([]int64{1}), tensor.Of([]int64{4}), tensor.Of([]int64{4})
	got := exported(t, last.checkpoint(t), averageOf(first.checkpoint(t)))
	require.Len(t, got, len(want))
	for name := range want {
		require.True(t, slices.Equal(want[name].Bytes(), got[name].Bytes()), name)
	}
}

func TestAverageJoinsSlicesOfACommittedFolder(t *testing.T) {
	folder := func(x float32) *checkpoint.Checkpoint {
		return tree{rankFile(1): dcpSlice(t, "[0]", []int64{1}, x), rankFile(2): dcpSlice(t, "[1]", []int64{1}, -x)}.commit(t)
	}
	require.Equal(t, map[string][]float32{"w": {3, -3}}, exported(t, folder(1), averageOf(folder(2), folder(6))).floats())
}

func TestAverageRefusesWhatHasNoMean(t *testing.T) {
	eightBits := tensors{"w": tensor.New(tensor.F8E4M3, 1)}
	for want, pair := range map[string][2]tensors{
		"w cannot be averaged: it is F32 [2] in checkpoint 1, and F32 [1]": {{"w": vector(1, 2)}, {"w": vector(1)}},
		"b cannot be averaged: it is missing":                              {{"w": vector(1)}, {"w": vector(1), "b": vector(1)}},
		"and missing in checkpoint":                                        {{"w": vector(1), "b": vector(1)}, {"w": vector(1)}},
		"it is F8_E4M3 [1], and no tensor of real floats":                  {eightBits, eightBits},
	} {
		_, err := PlanExport(t.Context(), pair[1].checkpoint(t), averageOf(pair[0].checkpoint(t)))
		require.ErrorContains(t, err, want)
	}
}

func TestDTypeConvertsFloatsThatFit(t *testing.T) {
	half := ExportOptions{Blend: Blend{DType: "F16"}}
	got := exported(t, tensors{"w": vector(1, -65504), "ids": tensor.Of([]int64{7})}.checkpoint(t), half)
	require.Equal(t, []tensor.Float16{0x3c00, 0xfbff}, tensor.Values[tensor.Float16](got["w"]))
	require.Equal(t, []int64{7}, tensor.Values[int64](got["ids"]))

	export, err := PlanExport(t.Context(), tensors{"w": vector(1, -65520)}.checkpoint(t), half)
	require.NoError(t, err)
	require.ErrorContains(t, export.Write(t.Context(), io.Discard), "w has a value that is too large for F16")
}

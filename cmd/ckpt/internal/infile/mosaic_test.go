package infile

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/shards"
)

// countingFile holds the numbers from 0, and counts the bytes that are read.
type countingFile struct {
	*bytes.Reader
	read int64
}

func (f *countingFile) ReadAt(data []byte, offset int64) (int, error) {
	f.read += int64(len(data))
	return f.Reader.ReadAt(data, offset)
}

func numbers(count int) (File, *countingFile) {
	values := make([]int32, count)
	for i := range values {
		values[i] = int32(i)
	}
	f := &countingFile{Reader: bytes.NewReader(mem.Bytes(values))}
	return File{"numbers", f.Size(), func(use func(io.ReaderAt) error) error { return use(f) }}, f
}

// checkCopy compares each element of a mosaic of three dimensions with where its view has it.
func checkCopy(t *testing.T, m Mosaic) {
	t.Helper()
	want := make([]int32, shards.Whole(m.Shape).Volume())
	for _, v := range m.Views {
		for n := range v.Volume() {
			i, j, k := n/v.Shape[2]/v.Shape[1], n/v.Shape[2]%v.Shape[1], n%v.Shape[2]
			at := ((v.Offset[0]+i)*m.Shape[1]+v.Offset[1]+j)*m.Shape[2] + v.Offset[2] + k
			want[at] = int32(v.Start/4 + i*v.Strides[0] + j*v.Strides[1] + k*v.Strides[2])
		}
	}
	var got bytes.Buffer
	require.NoError(t, m.Check())
	require.NoError(t, m.Copy(t.Context(), &got))
	require.True(t, bytes.Equal(mem.Bytes(want), got.Bytes()), "%+v", m)
}

func TestCopiesViewsOfAnyStrides(t *testing.T) {
	file, _ := numbers(1 << 18)
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		shape := []int64{1 + random.Int64N(6), 1 + random.Int64N(6), 1 + random.Int64N(6)}
		first, second := shards.Whole([]int64{shape[0], shape[1], shape[2]}), shards.Whole([]int64{shape[0], shape[1], shape[2]})
		cut := random.IntN(3)
		first.Shape[cut] = random.Int64N(shape[cut] + 1)
		second.Offset[cut], second.Shape[cut] = first.Shape[cut], shape[cut]-first.Shape[cut]
		m := Mosaic{Shape: shape, ElementSize: 4}
		for _, box := range []shards.Box{second, first} {
			choices := []int64{0, 1, 1, 2, box.Shape[2], box.Shape[1] * box.Shape[2], 5000}
			stride := func() int64 { return choices[random.IntN(len(choices))] }
			m.Views = append(m.Views, View{box, file, 4 * random.Int64N(9), []int64{stride(), stride(), stride()}})
		}
		checkCopy(t, m)
	}
}

func TestLargeViewsReadLittleMoreThanTheyGive(t *testing.T) {
	const side = 1500 // more than two blocks
	file, counter := numbers(side * side)
	for _, c := range []struct{ shape, strides []int64 }{
		{[]int64{1, side, side}, []int64{0, 1, side}},
		{[]int64{1, side, 3}, []int64{0, side, 1}},
		{[]int64{2, 1, side * side / 2}, []int64{1, 0, 2}},
	} {
		counter.read = 0
		box := shards.Whole(c.shape)
		checkCopy(t, Mosaic{c.shape, 4, []View{{box, file, 0, c.strides}}})
		require.LessOrEqual(t, counter.read, 8*4*box.Volume())
	}
}

func TestViewsMustFillTheArray(t *testing.T) {
	at := func(offset, length int64) View {
		return View{Box: shards.Box{Offset: []int64{offset}, Shape: []int64{length}}}
	}
	for _, views := range [][]View{{at(0, 2)}, {at(0, 2), at(1, 2)}, {at(0, 2), at(2, 3)}, nil} {
		require.Error(t, (&Mosaic{Shape: []int64{4}, Views: views}).Check())
	}
	require.NoError(t, (&Mosaic{Shape: []int64{4}, Views: []View{at(2, 2), at(0, 2), at(2, 2)}}).Check())
}

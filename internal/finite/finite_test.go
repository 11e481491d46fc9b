package finite

import (
	"encoding/binary"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// reference classifies by the definition of each type, and shares nothing with the code under test.
func reference(dtype string, bits uint64) (isNaN, isInf bool) {
	value := 0.0
	switch dtype {
	case "F64":
		value = math.Float64frombits(bits)
	case "F32", "C64":
		value = float64(math.Float32frombits(uint32(bits)))
	case "BF16":
		value = float64(math.Float32frombits(uint32(bits << 16)))
	case "F16":
		return bits&0x7fff > 0x7c00, bits&0x7fff == 0x7c00
	case "F8_E5M2":
		return reference("F16", bits<<8)
	case "F8_E4M3":
		return bits == 0x7f || bits == 0xff, false
	case "F8_E8M0":
		return bits == 0xff, false
	default:
		return bits == 0x80, false
	}
	return math.IsNaN(value), math.IsInf(value, 0)
}

func writeInPieces(rng *rand.Rand, s health.Scanner, data []byte) []health.Finding {
	for len(data) > 0 {
		n := min(len(data), 1+rng.IntN(1<<rng.IntN(11)))
		_, _ = s.Write(data[:n])
		data = data[n:]
	}
	return s.Findings()
}

func TestEveryBitPatternIsJudgedRightInEveryPlace(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for _, dtype := range slices.Sorted(maps.Keys(floatTypes)) {
		ft := floatTypes[dtype]
		for pattern := range uint64(1) << min(16, 8*ft.size) {
			// A wide type gets every value of its top 16 bits, with and without a lowest bit.
			bits := pattern
			if ft.size > 2 {
				bits = pattern<<(8*ft.size-16) | rng.Uint64N(2)
			}
			data := make([]byte, 3*blockSize+3*ft.size)
			at := ft.size * rng.IntN(len(data)/ft.size)
			copy(data[at:], binary.LittleEndian.AppendUint64(nil, bits)[:ft.size])
			isNaN, isInf := reference(dtype, bits)

			skipped := 3 * blockSize
			if isNaN || isInf {
				skipped = at / blockSize * blockSize
			}
			found := writeInPieces(rng, Arrays(Array{DType: dtype, Size: int64(len(data))}), data)
			isRight := len(found) == 0 && !isNaN && !isInf || len(found) == 1 && isNaN == (found[0].NaNs == 1) && isInf == (found[0].Infinities == 1)
			if !isRight || skipFinite(data, &ft.test) != skipped || skipFiniteWords(data, &ft.test) != skipped {
				t.Fatalf("%s %#x at byte %d: found %v", dtype, bits, at, found)
			}
		}
	}
}

func TestSeverityGoesByRoleAndPattern(t *testing.T) {
	inf, nan := float32(math.Inf(1)), float32(math.NaN())
	const expected, minor, suspect, diverged = health.Expected, health.Minor, health.Suspect, health.Diverged
	for name, c := range map[string]struct {
		values []float32
		want   [6]health.Severity // for Model, Weights, Other, Exempt, Unsure and Masked
	}{
		"one NaN":      {[]float32{1, 2, nan}, [6]health.Severity{diverged, diverged, minor, expected, minor, minor}},
		"a NaN scalar": {[]float32{nan}, [6]health.Severity{diverged, diverged, minor, expected, minor, minor}},
		"all NaN":      {[]float32{nan, nan}, [6]health.Severity{diverged, diverged, suspect, expected, diverged, diverged}},
		"an overflow":  {[]float32{1, 2, 3, 4, inf}, [6]health.Severity{diverged, diverged, minor, expected, minor, expected}},
		"a mask":       {[]float32{0, 0, 0, 0, 0, -inf}, [6]health.Severity{expected, diverged, expected, expected, expected, expected}},
		"a bias":       {[]float32{-1, -inf, -2, -1}, [6]health.Severity{expected, diverged, expected, expected, expected, expected}},
		"a best":       {[]float32{inf}, [6]health.Severity{expected, diverged, expected, expected, expected, expected}},
	} {
		for role, want := range c.want {
			s := Arrays(Array{DType: "F32", Size: 4 * int64(len(c.values)), Role: health.Role(role)})
			_, _ = s.Write(mem.Bytes(c.values))
			require.Equal(t, want, s.Findings()[0].Severity, "%s in role %d", name, role)
		}
	}
}

func TestKeysOfRecordsAreNoNumbers(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	scan := func(last ...float32) []health.Finding {
		values := append(slices.Repeat([]float32{nan, inf, 1, 2, 3}, 100), last...)
		return writeInPieces(rng, Records("rows", RecordLayout{Key: 2, Weights: 2, Total: 5}), mem.Bytes(values))
	}
	require.Empty(t, scan())
	require.Equal(t, []health.Finding{{Severity: health.Diverged, Name: "rows", Infinities: 1, Values: 303}}, scan(0, 0, 1, inf, 3))
	require.Equal(t, health.Minor, scan(0, 0, 1, 2, inf)[0].Severity)
	require.Equal(t, health.Diverged, scan(0, 0, 1, 2, nan)[0].Severity)
}

func TestFilesOfOtherPrograms(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	header, err := safetensors.EncodeHeader([]safetensors.Entry{
		{Name: "ids", DType: "U8", Shape: []int64{3}, Size: 3}, {Name: "none", DType: "F32", Shape: []int64{0}},
		{Name: "w", DType: "F32", Shape: []int64{2}, Size: 8}, {Name: "norm.running_var", DType: "F32", Shape: []int64{1}, Size: 4},
	}, 1)
	require.NoError(t, err)
	nan := float32(math.NaN())
	data := slices.Concat(header, []byte{255, 255, 255}, mem.Bytes([]float32{1, nan, nan}))
	scan := func(name string, data []byte) []health.Finding {
		return writeInPieces(rng, File(name, int64(len(data))), data)
	}
	for range 50 {
		require.Equal(t, []health.Finding{
			{Severity: health.Diverged, Name: "a/Model.SafeTensors: w", NaNs: 1, Values: 2},
			{Severity: health.Minor, Name: "a/Model.SafeTensors: norm.running_var", NaNs: 1, Values: 1},
		}, scan("a/Model.SafeTensors", data))
	}
	require.Equal(t, health.Minor, scan("model/history.safetensors", data)[0].Severity)
	require.Empty(t, scan("model.bin", data))
	for cut := range data {
		require.Empty(t, scan("model.safetensors", data[:cut]))
		require.Empty(t, scan("model.safetensors", data[cut+1:]))
	}
}

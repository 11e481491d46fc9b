package codec

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

const chunkSize = 4 << 20

// generate returns size bytes made by calling add over and over.
func generate(size int, add func(b []byte, r *rand.Rand) []byte) []byte {
	r := rand.New(rand.NewPCG(1, 2))
	b := make([]byte, 0, size+1024)
	for len(b) < size {
		b = add(b, r)
	}
	return b[:size]
}

func weight(r *rand.Rand) uint32 { return math.Float32bits(float32(r.NormFloat64() * 0.02)) }

func fp32(b []byte, r *rand.Rand) []byte { return binary.LittleEndian.AppendUint32(b, weight(r)) }

func bf16(b []byte, r *rand.Rand) []byte {
	return binary.LittleEndian.AppendUint16(b, uint16(weight(r)>>16))
}

func fp64(b []byte, r *rand.Rand) []byte {
	return binary.LittleEndian.AppendUint64(b, math.Float64bits(r.NormFloat64()))
}

func widenedBF16(b []byte, r *rand.Rand) []byte { return bf16(append(b, 0, 0), r) }

// tableRow adds a hashed key, five counters and ten weights.
func tableRow(b []byte, r *rand.Rand) []byte {
	b = binary.LittleEndian.AppendUint64(b, r.Uint64())
	for _, counter := range []int{r.IntN(26), 0, r.IntN(4), 1 + r.IntN(20), r.IntN(2)} {
		b = binary.LittleEndian.AppendUint32(b, math.Float32bits(float32(counter)))
	}
	for range 10 {
		b = fp32(b, r)
	}
	return b
}

// sparseMoments adds an optimizer row, most of which were never touched.
func sparseMoments(b []byte, r *rand.Rand) []byte {
	if r.IntN(10) > 0 {
		return append(b, make([]byte, 256)...)
	}
	for range 64 {
		b = fp32(b, r)
	}
	return b
}

func vocabulary(b []byte, r *rand.Rand) []byte {
	return fmt.Appendf(b, "  {\"token\": \"word%d\", \"special\": false},\n", r.IntN(50000))
}

func noise(b []byte, r *rand.Rand) []byte { return binary.LittleEndian.AppendUint64(b, r.Uint64()) }

func zeros(b []byte, _ *rand.Rand) []byte { return append(b, make([]byte, 64)...) }

var contents = []struct {
	name     string
	add      func([]byte, *rand.Rand) []byte
	maxShare float64 // of the raw size
}{
	{"bf16", bf16, 0.68},
	{"fp32", fp32, 0.85},
	{"fp64", fp64, 0.90},
	{"widened-bf16", widenedBF16, 0.34},
	{"table-rows", tableRow, 0.66},
	{"sparse-moments", sparseMoments, 0.11},
	{"text", vocabulary, 0.12},
	{"zeros", zeros, 0.001},
}

// roundTrip checks the contract of Encode and Decode, and returns the stored size.
func roundTrip(t testing.TB, src []byte) int {
	t.Helper()
	room := make([]byte, len(src))
	encoded := Encode(room, src)
	if encoded == nil {
		return len(src)
	}
	require.Less(t, len(encoded), len(src))
	require.Same(t, &room[0], &encoded[0], "the encoding is not in dst")
	decoded := bytes.Repeat([]byte{0xa5}, len(src))
	require.NoError(t, Decode(decoded, encoded))
	require.True(t, bytes.Equal(src, decoded), "decoded bytes differ")
	return len(encoded)
}

func TestShrinksAtAnyAlignment(t *testing.T) {
	for _, c := range contents {
		t.Run(c.name, func(t *testing.T) {
			data := generate(2*blockSize+40001, c.add)
			for skip := range 4 {
				share := float64(roundTrip(t, data[skip:])) / float64(len(data)-skip)
				require.LessOrEqual(t, share, c.maxShare, "from offset %d", skip)
			}
		})
	}
}

func TestLeavesAloneWhatDoesNotShrink(t *testing.T) {
	for _, size := range []int{0, 1, 7, 4096, blockSize + 1} {
		require.Nil(t, Encode(make([]byte, size), generate(size, noise)), "%d bytes", size)
	}
}

func TestMixturesRoundTripConcurrently(t *testing.T) {
	pieces := [][]byte{generate(blockSize, noise)}
	for _, c := range contents {
		pieces = append(pieces, generate(blockSize, c.add))
	}
	var group errgroup.Group
	for seed := range uint64(4) {
		group.Go(func() error {
			r := rand.New(rand.NewPCG(seed, 0))
			for round := range 40 {
				var src []byte
				for range 1 + r.IntN(5) {
					src = append(src, pieces[r.IntN(len(pieces))][:r.IntN(blockSize>>r.IntN(12))]...)
				}
				encoded, decoded := Encode(make([]byte, len(src)), src), make([]byte, len(src))
				if encoded != nil && (Decode(decoded, encoded) != nil || !bytes.Equal(decoded, src)) {
					return fmt.Errorf("seed %d, round %d: decoded bytes differ", seed, round)
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
}

func TestPlanesHoldOneByteOfEveryRecord(t *testing.T) {
	s := new(splitter)
	for _, width := range []int{2, 4, 8, 12} {
		records := generate(45*width, noise)
		planes := s.split(records, width)
		for i, b := range records {
			require.Equal(t, b, planes[i%width][i/width], "width %d, byte %d", width, i)
		}
	}
}

// The example in docs/reference/format.md.
func TestDecodesDocumentedExample(t *testing.T) {
	src, err := hex.DecodeString("020a" + "02" + "0003010203" + "04013f" + "ff")
	require.NoError(t, err)
	dst := make([]byte, 7)
	require.NoError(t, Decode(dst, src))
	require.Equal(t, []byte{1, 0x3f, 2, 0x3f, 3, 0x3f, 0xff}, dst)
}

func TestRejectsWrongLengths(t *testing.T) {
	for _, c := range contents {
		src := generate(20000, c.add)
		encoded := Encode(make([]byte, len(src)), src)
		require.Error(t, Decode(make([]byte, len(src)-8), encoded), c.name)
		require.Error(t, Decode(make([]byte, len(src)+8), encoded), c.name)
		require.Error(t, Decode(make([]byte, len(src)), encoded[:len(encoded)-1]), c.name)
		require.Error(t, Decode(make([]byte, len(src)), append(encoded, 0)), c.name)
	}
}

func TestRefusesBombsWithoutAllocating(t *testing.T) {
	var stream bytes.Buffer // a frame that does not state its size
	w := must(zstd.NewWriter(&stream, zstd.WithWindowSize(blockSize), zstd.WithEncoderLevel(zstd.SpeedFastest)))
	for range 64 {
		must(w.Write(make([]byte, 1<<20)))
	}
	require.NoError(t, w.Close())
	terabyteFrame := binary.LittleEndian.AppendUint64([]byte{0x28, 0xb5, 0x2f, 0xfd, 0xe0}, 1<<40)

	for name, src := range map[string][]byte{
		"unsized frame":  appendSection(nil, methodZstd, stream.Bytes()),
		"terabyte frame": appendSection(nil, methodZstd, append(terabyteFrame, 3, 0, 0x10, 0)),
		"huge section":   binary.AppendUvarint([]byte{byte(methodRaw)}, math.MaxUint64),
		"huge width":     appendSection(nil, methodPlanes, binary.AppendUvarint(nil, 1<<62)),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		require.Error(t, Decode(make([]byte, blockSize), src), name)
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(4<<20), name)
	}
}

func FuzzDecode(f *testing.F) {
	for _, c := range contents {
		for _, size := range []int{600, 5001} {
			f.Add(Encode(make([]byte, size), generate(size, c.add)), uint32(size))
		}
	}
	f.Fuzz(func(t *testing.T, src []byte, size uint32) {
		size %= 2 * blockSize
		guard := bytes.Repeat([]byte{0xa5}, 64)
		dst := slices.Concat(make([]byte, size), guard)
		_ = Decode(dst[:size], src)
		require.Equal(t, guard, dst[size:], "wrote past the end of dst")
	})
}

func FuzzRoundTrip(f *testing.F) {
	for _, c := range contents {
		f.Add(generate(1000, c.add), uint8(9))
	}
	f.Fuzz(func(t *testing.T, src []byte, repeats uint8) {
		roundTrip(t, bytes.Repeat(src, int(repeats)))
	})
}

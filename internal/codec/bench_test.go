package codec

import (
	"bytes"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
)

// BenchmarkCodec measures one core on generated contents.
func BenchmarkCodec(b *testing.B) {
	for _, c := range contents {
		b.Run(c.name, func(b *testing.B) { measure(b, generate(8*chunkSize, c.add)) })
	}
}

// BenchmarkFile measures one core on the file named by CKPT_BENCH_FILE, such as
// trained weights.
func BenchmarkFile(b *testing.B) {
	name := os.Getenv("CKPT_BENCH_FILE")
	if name == "" {
		b.Skip("CKPT_BENCH_FILE is not set")
	}
	data, err := os.ReadFile(name)
	require.NoError(b, err)
	measure(b, data)
}

// measure reports the best of several passes, beside plain zstd with entropy
// coding of literals, without which zstd does not shrink weights at all.
func measure(b *testing.B, data []byte) {
	chunks := slices.Collect(slices.Chunk(data, chunkSize))
	zw := must(zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithAllLitEntropyCompression(true)))
	zr := must(zstd.NewReader(nil))
	ours := &contender{encode: Encode, decode: Decode}
	plain := &contender{
		encode: func(dst, src []byte) []byte { return zw.EncodeAll(src, dst[:0]) },
		decode: func(dst, src []byte) error { _, err := zr.DecodeAll(src, dst[:0]); return err },
	}
	for b.Loop() {
		ours.pass(b, chunks)
		plain.pass(b, chunks)
	}
	size := float64(len(data))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*float64(ours.stored)/size, "%size")
	b.ReportMetric(100*float64(plain.stored)/size, "%size-zstd")
	b.ReportMetric(size/nanoseconds(ours.encoding), "encode-GB/s")
	b.ReportMetric(size/nanoseconds(ours.decoding), "decode-GB/s")
	b.ReportMetric(nanoseconds(plain.encoding)/nanoseconds(ours.encoding), "encode-x-zstd")
	b.ReportMetric(nanoseconds(plain.decoding)/nanoseconds(ours.decoding), "decode-x-zstd")
}

type contender struct {
	encode func(dst, src []byte) []byte
	decode func(dst, src []byte) error
	stored int
	// The best time for each chunk, which leaves out time lost to other processes.
	encoding, decoding []time.Duration
}

func (c *contender) pass(b *testing.B, chunks [][]byte) {
	if c.encoding == nil {
		c.encoding = slices.Repeat([]time.Duration{time.Hour}, len(chunks))
		c.decoding = slices.Clone(c.encoding)
	}
	room, decoded := make([]byte, chunkSize), make([]byte, chunkSize)
	c.stored = 0
	for i, chunk := range chunks {
		start := time.Now()
		encoded := c.encode(room, chunk)
		c.encoding[i] = min(c.encoding[i], time.Since(start))
		if encoded == nil {
			c.stored += len(chunk)
			c.decoding[i] = 0
			continue
		}
		c.stored += len(encoded)

		start = time.Now()
		err := c.decode(decoded[:len(chunk)], encoded)
		c.decoding[i] = min(c.decoding[i], time.Since(start))
		require.NoError(b, err)
		require.True(b, bytes.Equal(chunk, decoded[:len(chunk)]))
	}
}

func nanoseconds(times []time.Duration) (sum float64) {
	for _, t := range times {
		sum += float64(t)
	}
	return sum
}

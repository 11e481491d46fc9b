package codec

import (
	"encoding/binary"
	"math"
	"math/bits"
	"sync"
)

// A layout is a guess at what a block holds. A wrong guess costs size or speed,
// never correctness.
type layout struct {
	// width is the size of the records the block seems to be made of, or 1.
	width int
	// noisy means some byte of every record is random, as in dense weights, so
	// there are no repeats for zstd to find.
	noisy bool
}

const (
	// A block is sampled in stretches, spread evenly.
	sampleSize  = 4096
	stretchSize = 256

	// noiseBits is the entropy above which coding a byte does not pay.
	noiseBits = 7.7
	// minGain is the bits a byte that a wider record must save to be believed.
	minGain = 0.15
)

func guessLayout(block []byte) layout {
	if len(block) < stretchSize {
		return layout{width: 1}
	}
	var counts [8]histogram // by offset modulo 8
	stretches := min(sampleSize, len(block)) / stretchSize
	step := len(block) / stretches &^ 7
	for n := range stretches {
		for i, b := range block[n*step:][:stretchSize] {
			counts[i%8][b]++
		}
	}

	// Narrow the record for as long as that loses next to nothing.
	guess, least := layout{}, math.Inf(1)
	for width := 8; width >= 1; width /= 2 {
		mean, highest := 0.0, 0.0
		for i := range width {
			entropy := counts[i].entropy()
			mean += entropy / float64(width)
			highest = max(highest, entropy)
			if i >= width/2 && width > 1 {
				counts[i-width/2].add(&counts[i])
			}
		}
		least = min(least, mean)
		if mean < least+minGain {
			guess = layout{width: width, noisy: highest > noiseBits}
		}
	}
	if !guess.noisy {
		if width, ok := rowWidth(block); ok {
			guess.width = width
		}
	}
	return guess
}

// rowWidth looks for table rows: records of several 4-byte columns, such as a
// key, counters and weights. It finds the distance at which bytes agree most.
func rowWidth(block []byte) (width int, ok bool) {
	const window = 1024
	const minRows = 256 // fewer do not repay a Huffman table for each plane
	widest := min(maxWidth, len(block)/minRows)
	if widest < 16 {
		return 0, false
	}
	sample := block[len(block)/2:]
	var agree [maxWidth + 1]int
	best, total := 4, 0
	for lag := 4; lag <= widest; lag += 4 {
		agree[lag] = equalBytes(sample[:window], sample[lag:][:window])
		total += agree[lag]
		if agree[lag] > agree[best] {
			best = lag
		}
	}
	mean := total / (widest / 4)
	if agree[best]-mean < window/16 {
		return 0, false
	}
	// Every multiple of the width agrees as well as the width does.
	for lag := 4; lag < best; lag += 4 {
		if best%lag == 0 && 3*(agree[lag]-mean) >= 2*(agree[best]-mean) {
			return lag, true
		}
	}
	return best, true
}

// equalBytes counts the positions, in whole words, at which a and b agree.
func equalBytes(a, b []byte) int {
	const low7 = 0x7f7f7f7f7f7f7f7f
	count := 0
	for i := 0; i+8 <= len(a); i += 8 {
		differ := binary.LittleEndian.Uint64(a[i:]) ^ binary.LittleEndian.Uint64(b[i:])
		count += bits.OnesCount64(^((differ&low7 + low7) | differ | low7))
	}
	return count
}

// isNoise reports whether a sample of plane looks uniformly random.
func isNoise(plane []byte) bool {
	const samples = 512
	var counts histogram
	step := len(plane)/samples | 1 // odd, so as not to follow one column of a matrix
	for i := 0; i < len(plane); i += step {
		counts[plane[i]]++
	}
	return counts.entropy() > noiseBits
}

type histogram [256]int32

func (h *histogram) add(other *histogram) {
	for b, count := range other {
		h[b] += count
	}
}

// entropy estimates the bits a byte of the data that h, of at most sampleSize
// bytes, was sampled from.
func (h *histogram) entropy() float64 {
	nLogN := nLogNTable()
	var n, distinct int32
	var sum float32
	for _, count := range h {
		n += count
		distinct += min(count, 1)
		sum += nLogN[count]
	}
	// A small sample looks more orderly than its source. This is the
	// Miller-Madow correction.
	bias := float64(distinct-1) / (2 * math.Ln2)
	return (float64(nLogN[n]-sum) + bias) / float64(n)
}

var nLogNTable = sync.OnceValue(func() *[sampleSize + 1]float32 {
	var table [sampleSize + 1]float32
	for n := 1; n < len(table); n++ {
		table[n] = float32(float64(n) * math.Log2(float64(n)))
	}
	return &table
})

package testenv

import (
	"slices"
	"time"
)

// A Race holds the rounds of a benchmark, each of which times our code right beside
// several ways of doing the same without it.
type Race struct {
	seconds []float64   // ours
	ratios  [][]float64 // by way, and then by round
}

// Add records a round. The ways must be the same in every round.
func (r *Race) Add(ours time.Duration, ways ...time.Duration) {
	if r.ratios == nil {
		r.ratios = make([][]float64, len(ways))
	}
	r.seconds = append(r.seconds, ours.Seconds())
	for i, way := range ways {
		r.ratios[i] = append(r.ratios[i], way.Seconds()/ours.Seconds())
	}
}

// Ratio returns our median speed over that of the best way. Above 1, ours is faster.
func (r *Race) Ratio() float64 {
	var medians []float64
	for _, rounds := range r.ratios {
		medians = append(medians, median(rounds))
	}
	return slices.Min(medians)
}

// Rate returns our median MB/s, for rounds that move size bytes.
func (r *Race) Rate(size int) float64 { return float64(size) / 1e6 / median(r.seconds) }

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

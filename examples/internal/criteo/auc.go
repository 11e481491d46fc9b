package criteo

import (
	"math"
	"slices"
)

// AUC is the chance that a click scores above a non-click, with ties as half.
// It is 0.5 when the examples are all of one kind.
func AUC(examples []Example, scores []float32) float64 {
	var clicks, others []float32
	for i, e := range examples {
		if e.Click == 1 {
			clicks = append(clicks, scores[i])
		} else {
			others = append(others, scores[i])
		}
	}
	if len(clicks) == 0 || len(others) == 0 {
		return 0.5
	}
	slices.Sort(others)
	wins := 0.0
	for _, score := range clicks {
		below, _ := slices.BinarySearch(others, score)
		notAbove, _ := slices.BinarySearch(others, math.Nextafter32(score, math.MaxFloat32))
		wins += float64(below+notAbove) / 2
	}
	return wins / float64(len(clicks)) / float64(len(others))
}

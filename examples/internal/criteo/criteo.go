// Package criteo reads or makes up the click logs that the examples train on.
package criteo

import (
	"math"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
)

// A Criteo row is a label, 13 counts and 26 categories.
const (
	Counts     = 13
	Slots      = 26
	numColumns = 1 + Counts + Slots
)

// An Example is one impression, ready for the model.
type Example struct {
	Click  float32
	Counts [Counts]float32
	Keys   [Slots]uint64
}

// keyOf gives each category of each slot its own row of the embedding table.
func keyOf(slot int, category string) uint64 {
	return xxh3.HashStringSeed(strings.ToLower(category), uint64(slot))
}

// Generate makes n examples, the same on every run. Categories are as skewed as
// real ones, and clicks depend on a few of them and on two counts.
func Generate(n int) []Example {
	random := rand.New(rand.NewPCG(1, 2))
	category := rand.NewZipf(random, 1.3, 2, 5000)
	examples := make([]Example, n)
	for i := range examples {
		e := &examples[i]
		for c := range e.Counts {
			e.Counts[c] = float32(random.IntN(32)) / 8
		}
		logit := float64(e.Counts[0]-e.Counts[1])/2 - 1
		for slot := range e.Keys {
			e.Keys[slot] = keyOf(slot, strconv.FormatUint(category.Uint64(), 16))
			if slot < 6 {
				logit += float64(e.Keys[slot]%3) - 1
			}
		}
		draw := random.Float64()
		if draw < 1/(1+math.Exp(-logit)) {
			e.Click = 1
		}
	}
	return examples
}

package main

import (
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
)

// A Criteo row is a label, 13 counts and 26 categories.
const (
	numCounts  = 13
	numSlots   = 26
	numColumns = 1 + numCounts + numSlots
)

// An example is one impression, ready for the model.
type example struct {
	click  float32
	counts [numCounts]float32
	keys   [numSlots]uint64
}

// keyOf gives each category of each slot its own row of the embedding table.
func keyOf(slot int, category string) uint64 {
	return xxh3.HashStringSeed(strings.ToLower(category), uint64(slot))
}

// generate makes n examples, the same on every run. Categories are as skewed as
// real ones, and clicks depend on a few of them and on two counts.
func generate(n int) []example {
	random := rand.New(rand.NewPCG(1, 2))
	category := rand.NewZipf(random, 1.3, 2, 5000)
	examples := make([]example, n)
	for i := range examples {
		e := &examples[i]
		for c := range e.counts {
			e.counts[c] = float32(random.IntN(32)) / 8
		}
		logit := float64(e.counts[0]-e.counts[1])/2 - 1
		for slot := range e.keys {
			e.keys[slot] = keyOf(slot, strconv.FormatUint(category.Uint64(), 16))
			if slot < 6 {
				logit += float64(e.keys[slot]%3) - 1
			}
		}
		draw := random.Float64()
		if draw < sigmoid(logit) {
			e.click = 1
		}
	}
	return examples
}

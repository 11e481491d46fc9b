package testenv

import "testing"

// With -short, as under the race detector in CI, the longest tests try one case in
// shortStride. It is prime, so that it keeps step with no pattern in a save's calls.
const shortStride = 7

// Cases returns how many of its usual seeds or operations a random test should run.
func Cases(usual uint64) uint64 {
	if testing.Short() {
		return (usual + shortStride - 1) / shortStride
	}
	return usual
}

// Stride returns how far a test that strikes at every call should move on each time.
func Stride() int64 {
	if testing.Short() {
		return shortStride
	}
	return 1
}

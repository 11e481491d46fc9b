//go:build linux

package main

import (
	"fmt"
	"strings"
)

// The ratios replace whatever lies between these two lines of the performance page.
const (
	ratiosStart = "<!-- scripts/race.sh writes the Python ratios from here -->\n"
	ratiosEnd   = "<!-- scripts/race.sh writes the Python ratios up to here -->\n"
)

// pythonRatios compares the Python package with the others in the same heats, and with its goals.
func pythonRatios(large, small *heat, rounds int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "| Medians of %d rounds | From Python | Compared with | Theirs | Ratio | Goal |\n|---|--:|---|--:|--:|---|\n", rounds)
	speed := func(h *heat, title, metric, other, goal string) {
		mine, theirs := h.median(oursPython, metric), h.median(other, metric)
		fmt.Fprintf(&out, "| %s | %.3f s | %s | %.3f s | %.2f× the speed | %s |\n", title, mine, other, theirs, theirs/mine, goal)
	}
	speed(large, "Durable save, 1 GiB", save, ours, "at least 0.8")
	speed(large, "Durable save, 1 GiB", save, large.fastestPeer(save), "over 1")
	speed(large, "Cold load, 1 GiB", cold, oursStaged, "at least 0.8")
	speed(large, "Cold load, 1 GiB", cold, large.fastestPeer(cold), "over 1")
	speed(small, "Durable save, 20,000 tensors", save, "safetensors", "at least 2")
	speed(small, "Cold load, 20,000 tensors", cold, "safetensors", "at least 2")
	speed(small, "Cold load, 20,000 tensors", cold, "safetensors-pread", "")

	mine := func(metric string) float64 { return large.median(oursPython, metric) }
	copied := large.median(raw, stall)
	fmt.Fprintf(&out, "| Stall of the first save, 1 GiB | %.3f s | memcpy | %.3f s | %.2f× the time | at most 1.25 |\n",
		mine(stall), copied, mine(stall)/copied)
	fmt.Fprintf(&out, "| Extra memory of trainer and agent | %.0f MiB | the state | %d MiB | %+.0f MiB | at most +150 |\n",
		mine(saveMemory), large.mib, mine(saveMemory)-float64(large.mib))
	fmt.Fprintf(&out, "| Its growth over 500 saves of 12 MiB | %.0f MiB | | | | flat |\n", mine(growth))
	fmt.Fprintf(&out, "| A Python loop on one core, while a save runs on another | | the loop alone | | %.2f× the speed | at least 0.9 |\n",
		mine(loopSpeed))
	return out.String()
}

// fastestPeer returns the Python library, other than ours, with the shortest time.
func (h *heat) fastestPeer(metric string) (fastest string) {
	for _, name := range h.names {
		_, isPython := h.versions[name]
		if isPython && name != oursPython && (fastest == "" || h.median(name, metric) < h.median(fastest, metric)) {
			fastest = name
		}
	}
	return fastest
}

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

// pythonRatios compares the Python package with the others in the same heats.
func pythonRatios(large, small *heat, rounds int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "| Medians of %d rounds | From Python | Compared with | Theirs | Ratio |\n|---|--:|---|--:|--:|\n", rounds)
	speed := func(h *heat, title, metric, own, other string) {
		mine, theirs := h.median(own, metric), h.median(other, metric)
		fmt.Fprintf(&out, "| %s | %.3f s | %s | %.3f s | %.2f× the speed |\n", title, mine, other, theirs, theirs/mine)
	}
	speed(large, "Durable save, 1 GiB", save, oursPython, raw)
	speed(large, "Durable save, 1 GiB", save, oursPython, large.fastestPeer(save))
	speed(large, "Cold load, 1 GiB", cold, oursPython, large.fastestPeer(cold))
	speed(large, "Cold load in place, 1 GiB", cold, oursTuned, "safetensors")
	speed(large, "Warm load in place, 1 GiB", warm, oursTuned, "safetensors")
	speed(small, "Durable save, 20,000 tensors", save, oursPython, small.fastestPeer(save))
	speed(small, "Cold load, 20,000 tensors", cold, oursPython, small.fastestPeer(cold))

	mine := func(metric string) float64 { return large.median(oursPython, metric) }
	stalled := func(title string, seconds float64) {
		copied := large.median(raw, stall)
		fmt.Fprintf(&out, "| %s | %.3f s | memcpy | %.3f s | %.2f× the time |\n", title, seconds, copied, seconds/copied)
	}
	stalled("Stall of the first save, 1 GiB", mine(stall))
	stalled("With `overlap`: the first two, which are checked in full", large.median(oursTuned, "checked_stall_s"))
	stalled("With `overlap`: the later ones", large.median(oursTuned, stall))
	fmt.Fprintf(&out, "| Extra memory of trainer and agent | %.0f MiB | the state | %d MiB | %+.0f MiB |\n",
		mine(saveMemory), large.mib, mine(saveMemory)-float64(large.mib))
	fmt.Fprintf(&out, "| Its growth over 500 saves of 12 MiB | %.0f MiB | | | |\n", mine(growth))
	fmt.Fprintf(&out, "| A Python loop on one core, while a save runs on another | | the loop alone | | %.2f× the speed |\n",
		mine(loopSpeed))
	return out.String()
}

// fastestPeer returns the Python library, other than ours, with the shortest time.
func (h *heat) fastestPeer(metric string) (fastest string) {
	for _, name := range h.names {
		_, isPython := h.versions[name]
		if isPython && !isOurs(name) && (fastest == "" || h.median(name, metric) < h.median(fastest, metric)) {
			fastest = name
		}
	}
	return fastest
}

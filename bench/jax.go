//go:build linux

package main

import (
	"fmt"
	"strings"
)

const (
	jaxStart = "<!-- scripts/race.sh writes the JAX ratios from here -->\n"
	jaxEnd   = "<!-- scripts/race.sh writes the JAX ratios up to here -->\n"
)

// jaxRatios compares ckpt from JAX with whichever form of Orbax was faster at each task.
func jaxRatios(h *heat, rounds int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "| Medians of %d rounds | From JAX | Compared with | Theirs | Ratio |\n|---|--:|---|--:|--:|\n", rounds)
	for _, row := range [][2]string{{"Durable save, 1 GiB", save}, {"Cold load, 1 GiB", cold}, {"Stall, 1 GiB", stall}} {
		title, metric, other := row[0], row[1], "orbax-raw"
		if compressed := h.median("orbax", metric); compressed > 0 && compressed < h.median(other, metric) {
			other = "orbax"
		}
		mine, theirs := h.median(oursJAX, metric), h.median(other, metric)
		fmt.Fprintf(&out, "| %s | %.3f s | %s | %.3f s | %.2f× the speed |\n", title, mine, other, theirs, theirs/mine)
	}
	return out.String()
}

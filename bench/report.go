//go:build linux

package main

import (
	"fmt"
	"math"
	"runtime"
	"strings"
)

var timings = []struct{ metric, title string }{{save, "Durable save"}, {cold, "Cold load"}, {warm, "Warm load"}, {stall, "Async stall"}}

func tables(heats []*heat, rounds int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "# ckpt beside its peers\n\n`scripts/race.sh` writes this page. [performance.md](performance.md) gives the method and the machine.\n")
	fmt.Fprintf(&out, "Figures are medians of %d interleaved rounds on %d cores, in seconds.\n\n![Times for 1 GiB](race.svg)\n", rounds, runtime.NumCPU())
	goals(&out, heats[0], heats[1])
	for _, h := range heats {
		fmt.Fprintf(&out, "\n## %s\n\n| | Durable save | Cold load | Warm load | Async stall | Extra MiB, save | Extra MiB, load |\n|---|--:|--:|--:|--:|--:|--:|\n", h.title)
		for _, name := range h.names {
			fmt.Fprintf(&out, "| %s |", strings.TrimSpace(name+" "+h.versions[name]))
			for i, metric := range []string{save, cold, warm, stall, saveMemory, loadMemory} {
				if _, measured := h.samples[name][0][metric]; !measured {
					out.WriteString(" |")
				} else if i < len(timings) {
					fmt.Fprintf(&out, " %.3f |", h.median(name, metric))
				} else {
					fmt.Fprintf(&out, " %.0f |", h.median(name, metric))
				}
			}
			out.WriteString("\n")
		}
	}
	return out.String()
}

func goals(out *strings.Builder, big, small *heat) {
	out.WriteString("\n## Goals\n\nEach ratio is the other's time over ours, so more is better. A miss is in bold.\n\n")
	out.WriteString("| Work | Against | Goal | ckpt | ckpt, staged load |\n|---|---|--:|--:|--:|\n")
	peers := []string{"safetensors", "safetensors-pread", "dcp", "dcp-tuned", "orbax", "orbax-raw", "torch"}
	for _, goal := range []struct {
		work   string
		heat   *heat
		metric string
		rivals []string
		ratio  float64
	}{
		{"Save, 1 GiB", big, save, peers[:6], 1.5},
		{"Save, 1 GiB", big, save, []string{"torch"}, 3.5},
		{"Save, 1 GiB", big, save, []string{raw}, 0.9},
		{"Cold load", big, cold, peers, 1.25},
		{"Cold load", big, cold, []string{raw}, 0.9},
		{"Warm load", big, warm, []string{"dcp", "dcp-tuned"}, 1.8},
		{"Warm load", big, warm, []string{"safetensors"}, 0.65},
		{"Async stall", big, stall, []string{"dcp-tuned"}, 1},
		{"Async stall", big, stall, []string{raw}, 0.87},
		{"Save, small tensors", small, save, peers, 8},
		{"Cold load, small tensors", small, cold, peers, 3},
		{"Warm load, small tensors", small, warm, peers, 3},
	} {
		fastest, best := "", math.Inf(1)
		for _, rival := range goal.rivals {
			if time := goal.heat.median(rival, goal.metric); time > 0 && time < best {
				fastest, best = rival, time
			}
		}
		fmt.Fprintf(out, "| %s | %s | %g |", goal.work, fastest, goal.ratio)
		for _, name := range []string{ours, oursStaged} {
			switch time := goal.heat.median(name, goal.metric); {
			case time == 0:
				out.WriteString(" |")
			case best/time < goal.ratio:
				fmt.Fprintf(out, " **%.2f** |", best/time)
			default:
				fmt.Fprintf(out, " %.2f |", best/time)
			}
		}
		out.WriteString("\n")
	}
}

// chart draws one panel of bars for each timing.
func chart(h *heat) string {
	const labelWidth, panelWidth, barRoom, rowHeight, top = 170, 180, 130, 22, 56
	var out strings.Builder
	fmt.Fprintf(&out, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n",
		labelWidth+len(timings)*panelWidth, top+len(h.names)*rowHeight+8)
	fmt.Fprintf(&out, `<rect width="100%%" height="100%%" fill="white"/><text x="8" y="18" font-size="14">%s: seconds, shorter is better</text>`+"\n", h.title)
	for row, name := range h.names {
		fmt.Fprintf(&out, `<text x="8" y="%d">%s</text>`+"\n", top+row*rowHeight+12, name)
	}
	for panel, timing := range timings {
		x, slowest := labelWidth+panel*panelWidth, 0.0
		for _, name := range h.names {
			slowest = max(slowest, h.median(name, timing.metric))
		}
		fmt.Fprintf(&out, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", x, top-10, timing.title)
		for row, name := range h.names {
			time, colour := h.median(name, timing.metric), "#9aa5b1"
			if name == ours || name == oursStaged {
				colour = "#0b6bcb"
			}
			if y, width := top+row*rowHeight, int(barRoom*time/slowest); time > 0 {
				fmt.Fprintf(&out, `<rect x="%d" y="%d" width="%d" height="16" fill="%s"/><text x="%d" y="%d">%.2f</text>`+"\n", x, y, width, colour, x+width+4, y+12, time)
			}
		}
	}
	return out.String() + "</svg>\n"
}

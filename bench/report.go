//go:build linux

package main

import (
	"fmt"
	"runtime"
	"strings"
)

// The tables replace whatever lies between these two lines of the performance page.
const (
	tablesStart = "<!-- scripts/race.sh writes from here -->\n"
	tablesEnd   = "<!-- scripts/race.sh writes up to here -->\n"
)

var timings = []struct{ metric, title string }{{save, "Durable save"}, {cold, "Cold load"}, {warm, "Warm load"}, {stall, "Async stall"}}

// replaceBetween returns the page with text in place of what lies between two lines.
func replaceBetween(page, start, end, text string) (string, error) {
	before, rest, _ := strings.Cut(page, start)
	_, after, found := strings.Cut(rest, end)
	if !found {
		return "", fmt.Errorf("the page needs the lines %q and %q", start, end)
	}
	return before + start + "\n" + text + "\n" + end + after, nil
}

// rewritePage puts the ratios in the performance page, and the tables unless they are empty.
func rewritePage(page, tables, ratios string) (string, error) {
	page, err := replaceBetween(page, ratiosStart, ratiosEnd, ratios)
	if err != nil || tables == "" {
		return page, err
	}
	return replaceBetween(page, tablesStart, tablesEnd, tables)
}

func tables(heats []*heat, rounds int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "Times are in seconds. Each figure is the median of %d interleaved rounds on %d cores.\n", rounds, runtime.NumCPU())
	for _, h := range heats {
		fmt.Fprintf(&out, "\n### %s\n\n| | Durable save | Cold load | Warm load | Async stall | Extra MiB, save | Extra MiB, load |\n|---|--:|--:|--:|--:|--:|--:|\n", h.title)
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
			if isOurs(name) {
				colour = "#0b6bcb"
			}
			if y, width := top+row*rowHeight, int(barRoom*time/slowest); time > 0 {
				fmt.Fprintf(&out, `<rect x="%d" y="%d" width="%d" height="16" fill="%s"/><text x="%d" y="%d">%.2f</text>`+"\n", x, y, width, colour, x+width+4, y+12, time)
			}
		}
	}
	return out.String() + "</svg>\n"
}

//go:build linux

// Race times ckpt beside the disk's limits and the Python checkpoint libraries, in
// turns on one disk, and writes a table and a chart. scripts/race.sh runs it.
//
// The raw limit is described in raw.go. The stall is how long an asynchronous save holds up
// training; tuned ckpt's is that of a save after the first two, of tensors that belong to an
// optimizer. From Python, each load allocates its staging copy, and each save comes three
// seconds after a load. -python and -jax rewrite only their tables of ratios.
//
// The published machine gives free memory back to its host after two seconds. Touching a GiB
// then takes about 4.5 s, against 0.9 s if it was just freed, so large allocations are
// unsteady. Tensors of odd sizes below 32 MiB reach the disk through a copy, at 0.05 s for
// each GiB. With many small tensors from Python, the agent takes a fifth of the time.
package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
)

//go:embed peers.py
var peersScript string

const (
	ours       = "ckpt, in place"
	oursStaged = "ckpt, staged (default)"
	oursPython = "ckpt, from Python"   // as peers.py names it
	oursTuned  = "ckpt, Python, tuned" // with in_place and overlap
	oursJAX    = "ckpt, from JAX"
	raw        = "raw O_DIRECT, memcpy"
)

func isOurs(name string) bool { return strings.HasPrefix(name, "ckpt") }

// A heat is all the samples for one workload.
type heat struct {
	title string
	workload
	roomy bool
	// peers maps a Python program to the peers that it runs.
	peers    map[string][]string
	names    []string
	samples  map[string][]sample
	versions map[string]string
}

func main() {
	dir := flag.String("dir", ".", "a `folder` on the disk to measure")
	out := flag.String("out", "docs/reference", "the `folder` of performance.md, whose tables are replaced, and of race.svg")
	rounds := flag.Int("rounds", 3, "rounds of each workload")
	torch := flag.String("torch", "python", "a `Python` with PyTorch and safetensors 0.8")
	orbax := flag.String("orbax", "python", "a `Python` with JAX and Orbax")
	onlyJAX := flag.Bool("jax", false, "measure and rewrite only the ratios from JAX")
	onlyPython := flag.Bool("python", false, "measure and rewrite only the ratios of the Python package")
	flag.Parse()

	// Read the page first, so that a wrong -out does not cost a whole race.
	pageFile := filepath.Join(*out, "performance.md")
	page, err := os.ReadFile(pageFile)
	if err != nil {
		log.Fatal(err)
	}
	_, jaxErr := replaceBetween(string(page), jaxStart, jaxEnd, "ratios")
	if _, err := rewritePage(string(page), "tables", "ratios"); errors.Join(err, jaxErr) != nil {
		log.Fatalf("%s: %v", pageFile, errors.Join(err, jaxErr))
	}

	big := map[string][]string{*torch: {"ckpt", "ckpt-tuned", "safetensors", "dcp", "dcp-tuned", "torch"}}
	orbaxForms := []string{"orbax", "orbax-raw"}
	if *onlyPython { // the ratios need only the faster form of each library
		big[*torch], orbaxForms = []string{"ckpt", "ckpt-tuned", "safetensors", "dcp-tuned", "torch"}, []string{"orbax-raw"}
	}
	if *onlyJAX {
		clear(big)
	}
	big[*orbax] = slices.Concat(big[*orbax], []string{"ckpt-jax"}, orbaxForms)
	// DCP and Orbax take 10 to 100 times as long on small tensors as these do.
	small := map[string][]string{*torch: {"ckpt", "safetensors", "safetensors-pread", "torch"}}
	heats := []*heat{
		{title: "1 GiB in 193 tensors", workload: workload{mib: 1024}, roomy: true, peers: big},
		{title: "20,000 tensors of 1 KiB", workload: workload{tiny: 20_000}, roomy: true, peers: small},
		{title: "10 GiB in 193 tensors", workload: workload{mib: 10240}},
		{title: "200,000 tensors of 1 KiB", workload: workload{tiny: 200_000}, roomy: true},
	}
	if *onlyJAX {
		heats = heats[:1]
	} else if *onlyPython {
		heats = heats[:2]
	}
	for _, h := range heats {
		log.Print(h.title)
		if err := h.run(context.Background(), *dir, *rounds); err != nil {
			log.Fatal(err)
		}
		debug.FreeOSMemory()
	}
	fromJAX := jaxRatios(heats[0], *rounds)
	fmt.Print(fromJAX, "\n")
	newPage, _ := replaceBetween(string(page), jaxStart, jaxEnd, fromJAX) // checked above
	var chartErr error
	if !*onlyJAX {
		report, ratios := tables(heats, *rounds), pythonRatios(heats[0], heats[1], *rounds)
		fmt.Print(report, "\n", ratios)
		if *onlyPython {
			report = ""
		} else {
			chartErr = os.WriteFile(filepath.Join(*out, "race.svg"), []byte(chart(heats[0])), 0o666)
		}
		newPage, _ = rewritePage(newPage, report, ratios)
	}
	if err := errors.Join(chartErr, os.WriteFile(pageFile, []byte(newPage), 0o666)); err != nil {
		log.Fatal(err)
	}
}

func (h *heat) run(ctx context.Context, dir string, rounds int) error {
	h.samples, h.versions = map[string][]sample{}, map[string]string{}
	m, err := newModel(h.workload)
	if err != nil {
		return err
	}
	for range rounds {
		inPlace, staged, err := m.measure(ctx, dir, h.roomy)
		if err != nil {
			return err
		}
		h.add(ours, inPlace)
		h.add(oursStaged, staged)
		if h.mib > 0 {
			limits, err := measureRaw(dir, h.mib<<20)
			if err != nil {
				return err
			}
			h.add(raw, limits)
		}
		for python, peers := range h.peers {
			if err := h.runPeers(ctx, python, dir, peers); err != nil {
				return err
			}
		}
	}
	return nil
}

func (h *heat) add(name string, s sample) {
	if s != nil {
		if h.samples[name] == nil {
			h.names = append(h.names, name)
		}
		h.samples[name] = append(h.samples[name], s)
	}
}

func (h *heat) runPeers(ctx context.Context, python, dir string, peers []string) error {
	args := []string{"-c", peersScript, "--dir", dir, "--rounds", "1", "--mib", fmt.Sprint(h.mib), "--tiny", fmt.Sprint(h.tiny)}
	if h.mib > 0 && len(h.samples[oursPython]) == 0 { // it is slow, and the same in every round and heat
		args = append(args, "--growth")
	}
	cmd := exec.CommandContext(ctx, python, append(args, peers...)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s: %w", python, err)
	}
	for line := range bytes.Lines(out) {
		var row map[string]any
		if err := json.Unmarshal(line, &row); err != nil {
			return err
		}
		s := sample{}
		for metric, value := range row {
			if number, ok := value.(float64); ok {
				s[metric] = number
			}
		}
		name := fmt.Sprint(row["peer"])
		h.add(name, s)
		h.versions[name] = fmt.Sprint(row["version"])
	}
	return nil
}

// median returns 0 for what was not measured.
func (h *heat) median(name, metric string) float64 {
	var values []float64
	for _, s := range h.samples[name] {
		if value, measured := s[metric]; measured {
			values = append(values, value)
		}
	}
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[len(values)/2]
}

//go:build linux

package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// BenchmarkDisk is the race without the Python peers. Ratios are the limit's time
// over ours.
func BenchmarkDisk(b *testing.B) {
	for name, h := range map[string]*heat{
		"1GiB":  {workload: workload{mib: 1024}, roomy: true},
		"10GiB": {workload: workload{mib: 10240}},
		"small": {workload: workload{tiny: 20_000}, roomy: true},
	} {
		b.Run(name, func(b *testing.B) {
			require.NoError(b, h.run(b.Context(), b.TempDir(), b.N))
			b.ReportMetric(0, "ns/op")
			for _, timing := range timings {
				b.ReportMetric(h.median(ours, timing.metric), timing.metric)
				if time := h.median(oursStaged, timing.metric); time > 0 {
					b.ReportMetric(time, "staged_"+timing.metric)
				}
			}
			for _, metric := range []string{save, cold, stall} {
				if limit, time := h.median(raw, metric), h.median(ours, metric); limit > 0 && time > 0 {
					b.ReportMetric(limit/time, metric[:len(metric)-2]+"/raw")
				}
			}
			b.ReportMetric(h.median(ours, saveMemory), saveMemory)
			b.ReportMetric(h.median(ours, loadMemory), loadMemory)
		})
	}
}

func TestEveryTimingIsMeasured(t *testing.T) {
	h := &heat{workload: workload{tiny: 10}, roomy: true}
	require.NoError(t, h.run(t.Context(), t.TempDir(), 1))
	for _, timing := range timings {
		require.Positive(t, h.median(ours, timing.metric))
	}
	require.Contains(t, chart(h), oursStaged)
}

//go:build linux

package main

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
)

// unscanned saves a state without looking at its values.
type unscanned struct{ checkpoint.Snapshotter }

func (u unscanned) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := u.Snapshotter.Capture(ctx, req)
	for i := 0; err == nil && i < len(snapshot.Files); i++ {
		snapshot.Files[i].Scan = func() health.Scanner { return finite.Arrays() }
	}
	return snapshot, err
}

// BenchmarkScan gives the time of a durable save of 1 GiB, and of a background save's stall,
// over the same without the scan. Each is the median of pairs whose order alternates.
func BenchmarkScan(b *testing.B) {
	m, err := newModel(workload{mib: 1024})
	require.NoError(b, err)
	root := fs.Local(b.TempDir())
	measure := func(state checkpoint.Snapshotter, async bool) float64 {
		require.NoError(b, root.Remove(b.Context(), "."))
		saver, err := checkpoint.Open(b.Context(), root, checkpoint.Options{})
		require.NoError(b, err)
		unix.Sync()
		var s stopwatch
		seconds := s.time(func() error {
			_, err := saver.Save(b.Context(), checkpoint.SaveRequest{Parts: []checkpoint.Part{{Name: "model", State: state}}, Async: async})
			return err
		})
		s.do(saver.Close)
		require.NoError(b, s.err)
		return seconds
	}
	measure(&m.scope, true) // maps the buffer
	ratios := map[bool][]float64{}
	for round := 0; b.Loop(); round++ {
		for _, async := range []bool{false, true} {
			var seconds [2]float64
			for _, i := range []int{round % 2, 1 - round%2} {
				seconds[i] = measure([]checkpoint.Snapshotter{&m.scope, unscanned{&m.scope}}[i], async)
			}
			ratios[async] = append(ratios[async], seconds[0]/seconds[1])
		}
	}
	b.ReportMetric(0, "ns/op")
	for async, name := range map[bool]string{false: "save/unscanned", true: "stall/unscanned"} {
		b.ReportMetric(slices.Sorted(slices.Values(ratios[async]))[len(ratios[async])/2], name)
	}
}

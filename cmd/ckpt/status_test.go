package main

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestSparkline(t *testing.T) {
	for want, values := range map[string][]float64{
		"█▅▁":  {2, 1.1, 0},
		"▁▁":   {3, 3},
		"▁!█!": {-math.MaxFloat64, math.NaN(), math.MaxFloat64, math.Inf(1)},
	} {
		require.Equal(t, want, sparkline(values))
	}
}

func TestMetricCellLeavesOutWhatWasAbandoned(t *testing.T) {
	loss := func(value float64) trainstatus.Status {
		return trainstatus.Status{Metrics: trainstatus.Metrics{"loss": value}}
	}
	infos := []checkpoint.Info{{Status: loss(2)}, {}, {Status: loss(1)}, {Status: loss(9), Abandoned: true}}
	require.Equal(t, "█▁ 1", metricCell(infos, "loss", true))
	require.Equal(t, "1", metricCell(infos, "loss", false))
	require.Equal(t, "-", metricCell(infos, "accuracy", true))
}

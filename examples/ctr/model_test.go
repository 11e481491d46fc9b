package main

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/examples/internal/criteo"
)

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	n, batch := network{4, 5, 3, 1}, []criteo.Example{{Click: 1}, {Click: 0}}
	flat, input := make([]float32, n.size()), newMatrix(len(batch), n[0])
	for _, values := range [][]float32{flat, input.Data} {
		for i := range values {
			values[i] = random.Float32() - 0.3
		}
	}
	totalLoss := func() (loss float64) {
		for i, logit := range n.forward(flat, input)[len(n)-1].Data {
			loss -= math.Log(sigmoid(float64(logit * (2*batch[i].Click - 1))))
		}
		return loss
	}
	slope := func(x *float32) float64 {
		const h = 1e-3
		defer func(old float32) { *x = old }(*x)
		*x += h
		above := totalLoss()
		*x -= 2 * h
		return (above - totalLoss()) / (2 * h)
	}
	weightGrad, inputGrad := n.backward(flat, input, batch)
	require.NotZero(t, weightGrad[0])
	for i := range flat {
		require.InDelta(t, slope(&flat[i])/float64(len(batch)), weightGrad[i], 1e-3, "weight %d", i)
	}
	for i := range input.Data {
		require.InDelta(t, slope(&input.Data[i]), inputGrad.Data[i], 1e-3, "input %d", i)
	}
}

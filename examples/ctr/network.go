package main

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/ckpt/ckpt/examples/internal/criteo"
)

const (
	embeddingWidth = 10
	inputWidth     = criteo.Slots*embeddingWidth + criteo.Counts
)

// A matrix has one row for each example, or for each input of a layer.
type matrix = blas32.General

func newMatrix(rows, cols int) matrix {
	return asMatrix(make([]float32, rows*cols), cols)
}

func asMatrix(data []float32, cols int) matrix {
	return matrix{Rows: len(data) / cols, Cols: cols, Stride: cols, Data: data}
}

func row(m matrix, i int) []float32 { return m.Data[i*m.Cols:][:m.Cols] }

// A network is the widths of its layers, from the input to the click logit.
// Its weights are one flat vector, which is what a dense table holds.
type network []int

func newNetwork(hidden int) network { return network{inputWidth, hidden, hidden, hidden, 1} }

// size is the number of weights and biases.
func (n network) size() int {
	size := 0
	for i := range len(n) - 1 {
		size += (n[i] + 1) * n[i+1]
	}
	return size
}

// layer finds the weights and biases of layer i within flat.
func (n network) layer(flat []float32, i int) (weights matrix, biases []float32) {
	flat = flat[n[:i+1].size():n[:i+2].size()]
	return asMatrix(flat[:n[i]*n[i+1]], n[i+1]), flat[n[i]*n[i+1]:]
}

// forward returns the input and the output of every layer. The last holds logits.
func (n network) forward(flat []float32, input matrix) []matrix {
	activations := []matrix{input}
	for i := range len(n) - 1 {
		weights, biases := n.layer(flat, i)
		out := asMatrix(slices.Repeat(biases, input.Rows), len(biases))
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, activations[i], weights, 1, out)
		if i < len(n)-2 {
			for j, x := range out.Data {
				out.Data[j] = max(x, 0)
			}
		}
		activations = append(activations, out)
	}
	return activations
}

// backward returns the gradient of the mean log loss for the weights, and of each
// example's own loss for its input.
func (n network) backward(flat []float32, input matrix, batch []criteo.Example) (weightGrad []float32, inputGrad matrix) {
	activations := n.forward(flat, input)
	grad := activations[len(n)-1]
	for i, logit := range grad.Data {
		grad.Data[i] = float32(sigmoid(float64(logit))) - batch[i].Click
	}
	weightGrad = make([]float32, len(flat))
	mean := 1 / float32(len(batch))
	for i := len(n) - 2; i >= 0; i-- {
		dWeights, dBiases := n.layer(weightGrad, i)
		blas32.Gemm(blas.Trans, blas.NoTrans, mean, activations[i], grad, 0, dWeights)
		for j, g := range grad.Data {
			dBiases[j%grad.Cols] += mean * g
		}

		weights, _ := n.layer(flat, i)
		below := newMatrix(grad.Rows, n[i])
		blas32.Gemm(blas.NoTrans, blas.Trans, 1, grad, weights, 0, below)
		for j, x := range activations[i].Data {
			if i > 0 && x == 0 {
				below.Data[j] = 0
			}
		}
		grad = below
	}
	return weightGrad, grad
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

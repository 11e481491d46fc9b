package main

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/ckpt/ckpt/tensor"
)

const (
	batchSize = 32
	layers    = 5
)

var widths = [layers + 1]int64{pixels, 200, 200, 200, 200, classes}

// A network is a multilayer perceptron. Layer i turns activation xI into xI+1 with
// weights wI and biases bI. Those and their Adam moments (.m, .v) are persistable;
// activations and gradients (.grad) are temporary.
type network struct{ scope tensor.Scope }

func name(kind string, layer int, suffix string) string { return fmt.Sprint(kind, layer, suffix) }

func newNetwork() (n *network, err error) {
	n = new(network)
	rng := rand.New(rand.NewPCG(0, 0))
	parameter := func(name string, initial func() float32, shape ...int64) {
		t := tensor.New(tensor.F32, shape...)
		for i := range floats(t) {
			floats(t)[i] = initial()
		}
		err = errors.Join(err, n.scope.Add(name, t),
			n.scope.Add(name+".m", tensor.New(tensor.F32, shape...)),
			n.scope.Add(name+".v", tensor.New(tensor.F32, shape...)),
			n.scope.AddTemporary(name+".grad", tensor.F32, shape...))
	}
	for i, width := range widths {
		err = errors.Join(err,
			n.scope.AddTemporary(name("x", i, ""), tensor.F32, batchSize, width),
			n.scope.AddTemporary(name("x", i, ".grad"), tensor.F32, batchSize, width))
		if i < layers {
			xavier := float32(math.Sqrt(6 / float64(width+widths[i+1])))
			parameter(name("w", i, ""), func() float32 { return xavier * (2*rng.Float32() - 1) }, width, widths[i+1])
			parameter(name("b", i, ""), func() float32 { return 1 }, widths[i+1])
		}
	}
	return n, err
}

func floats(t *tensor.Tensor) []float32 { return tensor.Values[float32](t) }

func matrix(t *tensor.Tensor) blas32.General {
	shape := t.Shape()
	return blas32.General{Rows: int(shape[0]), Cols: int(shape[1]), Stride: int(shape[1]), Data: floats(t)}
}

func op(run func(t []*tensor.Tensor), uses ...string) tensor.Op {
	return tensor.Op{Uses: uses, Run: func(t []*tensor.Tensor) error { run(t); return nil }}
}

// forward returns the ops that leave the batch's logits in the last activation.
func forward(batch dataset) []tensor.Op {
	program := []tensor.Op{op(func(t []*tensor.Tensor) {
		x := floats(t[0])
		for row, e := range batch {
			for i, pixel := range e.image {
				x[row*pixels+i] = float32(pixel) / 255
			}
		}
	}, "x0")}
	for i := range layers {
		program = append(program, op(func(t []*tensor.Tensor) {
			x, w, b, y := t[0], t[1], floats(t[2]), floats(t[3])
			blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, matrix(x), matrix(w), 0, matrix(t[3]))
			for j := range y {
				y[j] += b[j%len(b)]
				if i < layers-1 {
					y[j] = float32(math.Tanh(float64(y[j])))
				}
			}
		}, name("x", i, ""), name("w", i, ""), name("b", i, ""), name("x", i+1, "")))
	}
	return program
}

// train takes the given step, counted from 1, and returns the batch's loss.
func (n *network) train(batch dataset, step int64) (loss float64, err error) {
	program := append(forward(batch), op(func(t []*tensor.Tensor) {
		loss = softmaxLoss(batch, floats(t[0]), floats(t[1]))
	}, name("x", layers, ""), name("x", layers, ".grad")))

	for i := layers - 1; i >= 0; i-- {
		x, w, dy := name("x", i, ""), name("w", i, ""), name("x", i+1, ".grad")
		program = append(program, op(parameterGradients, x, dy, w+".grad", name("b", i, ".grad")))
		if i > 0 {
			program = append(program, op(inputGradient, x, dy, w, x+".grad"))
		}
		for _, p := range []string{w, name("b", i, "")} {
			program = append(program, op(func(t []*tensor.Tensor) {
				adam(floats(t[0]), floats(t[1]), floats(t[2]), floats(t[3]), step)
			}, p, p+".grad", p+".m", p+".v"))
		}
	}
	err = n.scope.Run(program)
	return loss, err
}

func softmaxLoss(batch dataset, logits, gradient []float32) (loss float64) {
	for row, e := range batch {
		z := logits[row*classes:][:classes]
		top, sum := slices.Max(z), 0.0
		for _, v := range z {
			sum += math.Exp(float64(v - top))
		}
		for class, v := range z {
			p := math.Exp(float64(v-top)) / sum
			if class == int(e.label) {
				loss -= math.Log(p) / batchSize
				p--
			}
			gradient[row*classes+class] = float32(p / batchSize)
		}
	}
	return loss
}

func parameterGradients(t []*tensor.Tensor) {
	x, dy, dw, db := t[0], t[1], t[2], floats(t[3])
	blas32.Gemm(blas.Trans, blas.NoTrans, 1, matrix(x), matrix(dy), 1, matrix(dw))
	for j, g := range floats(dy) {
		db[j%len(db)] += g
	}
}

func inputGradient(t []*tensor.Tensor) {
	x, dy, w, dx := floats(t[0]), t[1], t[2], floats(t[3])
	blas32.Gemm(blas.NoTrans, blas.Trans, 1, matrix(dy), matrix(w), 1, matrix(t[3]))
	for j, y := range x {
		dx[j] *= 1 - y*y // the slope of tanh
	}
}

func adam(w, gradient, m, v []float32, step int64) {
	const rate, beta1, beta2, epsilon = 1e-3, 0.9, 0.999, 1e-8
	corrected := float32(rate * math.Sqrt(1-math.Pow(beta2, float64(step))) / (1 - math.Pow(beta1, float64(step))))
	for i, g := range gradient {
		m[i] = beta1*m[i] + (1-beta1)*g
		v[i] = beta2*v[i] + (1-beta2)*g*g
		w[i] -= corrected * m[i] / (float32(math.Sqrt(float64(v[i]))) + epsilon)
	}
}

func (n *network) accuracy(test dataset) (float64, error) {
	correct := 0
	for batch := range slices.Chunk(test, batchSize) {
		score := op(func(t []*tensor.Tensor) {
			for row, e := range batch {
				if z := floats(t[0])[row*classes:][:classes]; z[e.label] == slices.Max(z) {
					correct++
				}
			}
		}, name("x", layers, ""))
		if err := n.scope.Run(append(forward(batch), score)); err != nil {
			return 0, err
		}
	}
	return float64(correct) / float64(len(test)), nil
}

// digest hashes all weights and optimizer state.
func (n *network) digest() string {
	hash := sha256.New()
	for _, name := range n.scope.Alive() {
		hash.Write(n.scope.Get(name).Bytes())
	}
	return hex.EncodeToString(hash.Sum(nil))
}

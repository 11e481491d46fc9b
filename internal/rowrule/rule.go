// Package rowrule is the arithmetic of a sparse row, shared by the tables and
// the GPU cache.
//
// Results are the same bits on every processor. Each product that feeds a sum
// is converted explicitly, which stops the compiler from fusing the two, and
// only correctly rounded operations are used.
package rowrule

import "math"

// A Kind is an update rule.
type Kind int

// The rules, with the state each keeps for n weights.
const (
	Naive      Kind = iota // none
	AdaGrad                // one sum of squares
	StdAdaGrad             // n sums of squares
	Adam                   // n first moments, n second moments, two powers
)

// A Rule updates a vector of weights. No field has a default.
type Rule struct {
	Kind                  Kind
	LearningRate          float32
	InitialG2Sum          float32
	InitialRange          float32
	MinBound, MaxBound    float32
	Beta1, Beta2, Epsilon float32
}

// StateWidth is the number of floats of state kept for n weights.
func (r *Rule) StateWidth(n int) int {
	switch r.Kind {
	case AdaGrad:
		return 1
	case StdAdaGrad:
		return n
	case Adam:
		return 2*n + 2
	default:
		return 0
	}
}

// DividesByShow reports whether Update uses its scale.
func (r *Rule) DividesByShow() bool { return r.Kind == AdaGrad || r.Kind == StdAdaGrad }

// Clamp bounds w. NaN becomes the lower bound.
func (r *Rule) Clamp(w float32) float32 {
	switch {
	case w > r.MaxBound:
		return r.MaxBound
	case w >= r.MinBound:
		return w
	default:
		return r.MinBound
	}
}

// InitialWeight is the starting value of weight i of a row, where the scalar
// weight is 0 and the embedding starts at 1.
func (r *Rule) InitialWeight(seed, key uint64, i int) float32 {
	unit := float32(int32(Random(seed, key, i)>>40)-1<<23) / (1 << 23) // exact, in [-1, 1)
	return r.Clamp(unit * r.InitialRange)
}

func (r *Rule) initState(state []float32) {
	clear(state)
	if r.Kind == Adam {
		state[len(state)-2], state[len(state)-1] = r.Beta1, r.Beta2
	}
}

// CarryState copies into fresh state what another rule's state has for the same weights.
// It copies nothing between rules of different kinds.
func (r *Rule) CarryState(state []float32, from *Rule, old []float32) {
	switch {
	case r.Kind != from.Kind:
	case r.Kind == Adam:
		n, oldN := len(state)/2-1, len(old)/2-1
		copy(state[:n], old[:oldN])
		copy(state[n:2*n], old[oldN:2*oldN])
		copy(state[2*n:], old[2*oldN:])
	default:
		copy(state, old)
	}
}

// Update applies a gradient to weights. The state may have been sized for more
// weights than are passed.
func (r *Rule) Update(weights, state, gradient []float32, scale float32) {
	gradient = gradient[:len(weights)]
	switch r.Kind {
	case Naive:
		for i, g := range gradient {
			weights[i] = r.Clamp(weights[i] - float32(r.LearningRate*g))
		}
	case AdaGrad:
		damping, squares := r.damping(state[0]), 0.0
		for i, g := range gradient {
			h := float64(g / scale)
			weights[i] = r.descend(weights[i], h, damping)
			squares += float64(h * h)
		}
		state[0] = float32(float64(state[0]) + squares/float64(len(weights)))
	case StdAdaGrad:
		for i, g := range gradient {
			h := float64(g / scale)
			weights[i] = r.descend(weights[i], h, r.damping(state[i]))
			state[i] = float32(float64(state[i]) + float64(h*h))
		}
	case Adam:
		r.adam(weights, state, gradient)
	}
}

func (r *Rule) damping(g2sum float32) float64 {
	return float64(Sqrt(r.InitialG2Sum / (r.InitialG2Sum + g2sum)))
}

func (r *Rule) descend(w float32, h, damping float64) float32 {
	return r.Clamp(float32(float64(w) - float64(float64(r.LearningRate)*h*damping)))
}

func (r *Rule) adam(weights, state, gradient []float32) {
	n := len(state)/2 - 1
	m, v, powers := state[:n], state[n:2*n], state[2*n:]
	rate := r.LearningRate * (Sqrt(1-powers[1]) / (1 - powers[0]))
	for i, g := range gradient {
		m[i] = float32(r.Beta1*m[i]) + float32((1-r.Beta1)*g)
		v[i] = float32(r.Beta2*v[i]) + float32((1-r.Beta2)*g*g)
		if rate != 0 { // the quotient can be infinite
			weights[i] = r.Clamp(weights[i] - float32(rate*(m[i]/(Sqrt(v[i])+r.Epsilon))))
		}
	}
	powers[0] *= r.Beta1
	powers[1] *= r.Beta2
}

// Sqrt is the correctly rounded float32 square root.
func Sqrt(x float32) float32 { return float32(math.Sqrt(float64(x))) }

// Mix is the SplitMix64 finalizer: a one-to-one hash of 64 bits. Stored tables
// depend on it.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Random returns draw i of the sequence that seed and key select.
func Random(seed, key uint64, i int) uint64 {
	const gamma = 0x9e3779b97f4a7c15
	return Mix(Mix(Mix(seed+gamma)^key) + gamma*uint64(i+1))
}

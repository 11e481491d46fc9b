package ps

import (
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// update applies a gradient to state, which holds the Arrays one after another.
// Products are converted before they are added, so that no processor fuses the two.
func (c *DenseConfig) update(state []float32, scalars *tableformat.Scalars, gradient []float32) {
	array := func(i int) []float32 { return nth(state, i, len(gradient)) }
	w, rate := array(0), scalars.RateScale*c.LearningRate
	switch c.Optimizer {
	case SGD:
		for i, g := range gradient {
			w[i] -= float32(rate * g)
		}
	case Sum:
		for i, g := range gradient {
			w[i] += g
		}
	case Summary:
		for i, g := range gradient {
			w[i] = float32(0.999999*w[i]) + g
		}
	case Adam:
		const beta1, beta2, epsilon float32 = 0.9, 0.999, 1e-8
		scalars.Beta1Power = float32(scalars.Beta1Power * beta1)
		scalars.Beta2Power = float32(scalars.Beta2Power * beta2)
		correction := rowrule.Sqrt(1 - scalars.Beta2Power)
		rate, floor := rate*(correction/(1-scalars.Beta1Power)), float32(epsilon*correction)
		m, v := array(1), array(2)
		for i, g := range gradient {
			m[i] = float32(beta1*m[i]) + float32((1-beta1)*g)
			v[i] = float32(beta2*v[i]) + float32((1-beta2)*g*g)
			w[i] -= float32(rate * (m[i] / (rowrule.Sqrt(v[i]) + floor)))
		}
	case AdamD2Sum:
		d, s, m := array(1), array(2), array(3)
		for i, g := range gradient {
			d[i] = float32(c.AdaDecay*d[i]) + 1
			s[i] = float32(c.AdaDecay*s[i]) + float32(g*g)
			m[i] = float32(c.MomentDecay*m[i]) + float32((1-c.MomentDecay)*g)
			floor := float32(c.AdaEpsilon * d[i])
			w[i] -= float32(c.LearningRate * m[i] * rowrule.Sqrt((d[i]+floor)/(s[i]+floor)))
		}
	}
}

package ps

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// update applies a gradient to state, which holds the Arrays one after another.
// Products are converted before they are added, so that no processor fuses the two.
func (c *DenseConfig) update(state []float32, scalars *tableformat.Scalars, gradient []float32) {
	array := func(i int) []float32 { return nth(state, i, len(gradient)) }
	w, rate := array(0), scalars.RateScale*valueOf(c.LearningRate)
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
		rate, adaDecay, momentDecay := valueOf(c.LearningRate), valueOf(c.AdaDecay), valueOf(c.MomentDecay)
		for i, g := range gradient {
			d[i] = float32(adaDecay*d[i]) + 1
			s[i] = float32(adaDecay*s[i]) + float32(g*g)
			m[i] = float32(momentDecay*m[i]) + float32((1-momentDecay)*g)
			floor := float32(c.AdaEpsilon * d[i])
			w[i] -= float32(rate * m[i] * rowrule.Sqrt((d[i]+floor)/(s[i]+floor)))
		}
	}
}

// CheckPush refuses a gradient that is not finite, or that could make a weight or its optimizer's
// state overflow. The answer depends on no weight, so it is the same for every server.
func (c DenseConfig) CheckPush(gradient []float32) error {
	limit := c.WithDefaults().gradientLimit()
	if rowrule.Largest(gradient) < limit {
		return nil
	}
	if err := rowrule.CheckDense("push", gradient, len(gradient)); err != nil {
		return err
	}
	i := slices.IndexFunc(gradient, func(g float32) bool { return max(g, -g) >= limit })
	if i < 0 {
		return nil
	}
	return fmt.Errorf("push: value %d is %v, which could make the table overflow: its settings allow less than %.3g", i, gradient[i], limit)
}

func (c DenseConfig) gradientLimit() float32 {
	gain := c.LearningRate // the most that a gradient is multiplied by
	switch c.Optimizer {
	case Sum, Summary:
		return rowrule.MaxAddend
	case Adam:
		if gain > rowrule.MaxFactor { // its step does not shrink with the gradient
			return 0
		}
	case AdamD2Sum:
		if c.AdaEpsilon > rowrule.MaxFactor { // it is multiplied by a count of pushes
			return 0
		}
		gain *= rowrule.Sqrt((1 + c.AdaEpsilon) / c.AdaEpsilon)
	}
	return min(rowrule.MaxFactor, rowrule.MaxAddend/gain)
}

// checkRateScale keeps the scaled rate within what gradientLimit allows for.
func (c *DenseConfig) checkRateScale(scale float32) error {
	switch {
	case scale == 0 && c.Optimizer != SGD && c.Optimizer != Adam:
		return fmt.Errorf("a rate scale of 0 cannot freeze a table whose optimizer is %s, which does not use it", c.Optimizer)
	case scale > 1 && scale*c.LearningRate > rowrule.MaxFactor:
		return fmt.Errorf("a rate scale of %v could make the table overflow", scale)
	}
	return checkNonNegative("the rate scale", scale)
}

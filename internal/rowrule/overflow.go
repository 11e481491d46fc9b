package rowrule

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// Adding less than 2¹⁰³ to a finite float32 never gives infinity, as the largest one rounds
// back to itself. A push within these limits therefore leaves any row finite. That can be
// told without the row: by a client for all its servers, and by a table that holds the push.
const (
	MaxAddend = 1 << 100
	MaxFactor = 1 << 50 // of a value that is squared, or multiplied by another such
)

const magnitudeBits = 1<<31 - 1

// Largest returns the greatest magnitude among values, or NaN if one is.
func Largest(values []float32) float32 {
	var a, b, c, d uint32
	for ; len(values) >= 4; values = values[4:] {
		a, b = max(a, math.Float32bits(values[0])&magnitudeBits), max(b, math.Float32bits(values[1])&magnitudeBits)
		c, d = max(c, math.Float32bits(values[2])&magnitudeBits), max(d, math.Float32bits(values[3])&magnitudeBits)
	}
	for _, x := range values {
		a = max(a, math.Float32bits(x)&magnitudeBits)
	}
	return math.Float32frombits(max(a, b, c, d))
}

// CheckPush refuses gradients that the rules cannot apply, or that could make a row overflow.
func (f *Format) CheckPush(keys []uint64, gradients []float32) error {
	if err := CheckWidth("push", keys, gradients, f.PushWidth); err != nil {
		return err
	}
	largest := Largest(gradients)
	if !IsFinite(largest) {
		return CheckValues("push", keys, gradients, f.PushWidth)
	}
	c := &f.CTR
	if err := cmp.Or(c.Weight.checkSettings(), c.Embedding.checkSettings()); err != nil {
		return fmt.Errorf("push: %w", err)
	}
	dividesByShow := c.ShowScale && (c.Weight.DividesByShow() || c.Embedding.DividesByShow())
	isModest := largest <= MaxFactor && Largest([]float32{c.NonClickCoeff, c.ClickCoeff}) <= MaxFactor/4
	for i, key := range keys {
		push := gradients[i*f.PushWidth:][:f.PushWidth]
		if isModest && (!dividesByShow || largest < MaxFactor*push[PushShow]) {
			continue
		}
		if dividesByShow && push[PushShow] <= 0 {
			return fmt.Errorf("push: show of key %d is %v, but AdaGrad divides by it, so it must be positive", key, push[PushShow])
		}
		if err := f.checkSizes(push); err != nil {
			return fmt.Errorf("push: key %d has %w, which could make its row overflow", key, err)
		}
	}
	return nil
}

// checkSettings finds the settings under which an update is NaN, and so ends at the lower bound.
func (r *Rule) checkSettings() error {
	switch {
	case r.DividesByShow() && r.InitialG2Sum == 0:
		return errors.New("with an initial_g2sum of 0, a row's first step is 0/0")
	case r.Kind == Adam && r.LearningRate > MaxFactor:
		return fmt.Errorf("a learning_rate of %v could make Adam's step overflow", r.LearningRate)
	}
	return nil
}

func (f *Format) checkSizes(push []float32) error {
	if f.Geo {
		return checkSize("a difference", Largest(push), MaxAddend)
	}
	c, show := &f.CTR, push[PushShow]
	return cmp.Or(
		checkSize("a show or click", Largest(push[PushShow:PushWeight]), MaxAddend),
		checkSize("a score", c.Score(show, push[PushClick]), MaxAddend),
		c.checkGradient(&c.Weight, push[PushWeight:PushEmbedding], show),
		c.checkGradient(&c.Embedding, push[PushEmbedding:], show),
	)
}

func (c *CTR) checkGradient(r *Rule, gradient []float32, show float32) error {
	switch {
	case r.Kind == Naive: // keeps no state, and any step ends within the bounds
		return nil
	case r.DividesByShow() && c.ShowScale:
		return checkSize("a gradient, divided by its show,", Largest(gradient)/show, MaxFactor)
	}
	return checkSize("a gradient", Largest(gradient), MaxFactor)
}

func checkSize(what string, value, limit float32) error {
	if value >= -limit && value <= limit {
		return nil
	}
	return fmt.Errorf("%s of size %v, above the limit of %.3g", what, value, limit)
}

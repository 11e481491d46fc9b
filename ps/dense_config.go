package ps

import (
	"cmp"
	"fmt"

	"github.com/ckpt/ckpt/ps/internal/initializer"
)

// An Optimizer names the update rule of a dense table.
type Optimizer string

// The optimizers. The empty one is SGD.
const (
	SGD       Optimizer = "sgd"
	Adam      Optimizer = "adam"
	AdamD2Sum Optimizer = "adam_d2sum" // momentum over a decayed mean of squared gradients
	Sum       Optimizer = "sum"        // adds what is pushed
	Summary   Optimizer = "summary"    // adds what is pushed to a slowly decaying total
)

// DenseConfig describes a dense table. A zero field takes its default; for zero itself, use [Zero].
type DenseConfig struct {
	// Size is the number of weights over all servers. It has no default.
	Size        int         `json:"size" yaml:"size"`
	Initializer Initializer `json:"initializer,omitempty" yaml:"initializer,omitempty"`
	Optimizer   Optimizer   `json:"optimizer,omitempty" yaml:"optimizer,omitempty"`
	// LearningRate defaults to 0.01 for SGD, 0.001 for Adam and 5e-6 for AdamD2Sum.
	LearningRate float32 `json:"learning_rate,omitempty" yaml:"learning_rate,omitempty"`
	// Mode is Async or Sync.
	Mode Mode `json:"mode,omitempty" yaml:"mode,omitempty"`
	// MomentDecay, AdaDecay and AdaEpsilon are AdamD2Sum's. The defaults are 0.99,
	// 0.9999 and 1e-8.
	MomentDecay float32 `json:"moment_decay,omitempty" yaml:"moment_decay,omitempty"`
	AdaDecay    float32 `json:"ada_decay,omitempty" yaml:"ada_decay,omitempty"`
	AdaEpsilon  float32 `json:"ada_epsilon,omitempty" yaml:"ada_epsilon,omitempty"`
}

// WithDefaults returns a copy of c with every default filled in.
func (c DenseConfig) WithDefaults() DenseConfig {
	c.Optimizer, c.Mode = cmp.Or(c.Optimizer, SGD), cmp.Or(c.Mode, Async)
	switch c.Optimizer {
	case SGD:
		c.LearningRate = cmp.Or(c.LearningRate, 0.01)
	case Adam:
		c.LearningRate = cmp.Or(c.LearningRate, 0.001)
	case AdamD2Sum:
		c.LearningRate = cmp.Or(c.LearningRate, 5e-6)
		c.MomentDecay = cmp.Or(c.MomentDecay, 0.99)
		c.AdaDecay = cmp.Or(c.AdaDecay, 0.9999)
		c.AdaEpsilon = cmp.Or(c.AdaEpsilon, 1e-8)
	}
	return c
}

// Validate reports the first setting that is out of range.
func (c DenseConfig) Validate() error {
	const maxSize = 1 << 36
	c = c.WithDefaults()
	if c.LearningRate == Zero && (c.Optimizer == Sum || c.Optimizer == Summary) {
		return fmt.Errorf("a learning_rate of 0 cannot freeze a table whose optimizer is %s, which adds what is pushed", c.Optimizer)
	}
	_, err := initializer.Parse(string(c.Initializer))
	return cmp.Or(
		checkRange("size", c.Size, 1, maxSize),
		err,
		checkOneOf("optimizer", c.Optimizer, SGD, Adam, AdamD2Sum, Sum, Summary),
		checkNonNegative("learning_rate", c.LearningRate),
		checkOneOf("mode", c.Mode, Async, Sync),
		checkDecay("moment_decay", c.MomentDecay),
		checkRange("ada_decay", c.AdaDecay, 0, 1),
		checkEpsilon("ada_epsilon", c.AdaEpsilon),
	)
}

// Arrays names the full-length arrays that the table keeps: the weights, "w",
// and then the optimizer's state.
func (c DenseConfig) Arrays() []string {
	switch c.Optimizer {
	case Adam:
		return []string{"w", "m", "v"}
	case AdamD2Sum:
		return []string{"w", "d2sum", "g2sum", "moment"}
	default:
		return []string{"w"}
	}
}

// describeShape describes what decides the meaning of the stored floats.
func (c DenseConfig) describeShape() string {
	return fmt.Sprintf("dense table of size %d (%s)", c.Size, c.Optimizer)
}

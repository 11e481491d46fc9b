package ps

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/ckpt/ckpt/internal/rowrule"
)

const (
	maxDim         = 1 << 14
	maxGeoTrainers = 1 << 12
)

// A RuleKind names an update rule for sparse weights.
type RuleKind string

// The rules. The empty one is AdaGradRule.
const (
	NaiveRule      RuleKind = "naive"       // plain SGD
	AdaGradRule    RuleKind = "adagrad"     // one sum of squares for the vector
	StdAdaGradRule RuleKind = "std_adagrad" // one for each element
	AdamRule       RuleKind = "adam"
)

// A Rule says how sparse weights start and learn. A zero field takes its
// default. For zero itself, use a pointer to it or, in the other fields, [Zero].
type Rule struct {
	Kind RuleKind `json:"kind,omitempty" yaml:"kind,omitempty"`
	// LearningRate defaults to 0.05, or 0.001 for Adam.
	LearningRate float32 `json:"learning_rate,omitempty" yaml:"learning_rate,omitempty"`
	// InitialG2Sum damps AdaGrad's first steps. The default is 3.
	InitialG2Sum *float32 `json:"initial_g2sum,omitempty" yaml:"initial_g2sum,omitempty"`
	// InitialRange bounds the size of random starting weights. The default is 0.0001.
	InitialRange *float32 `json:"initial_range,omitempty" yaml:"initial_range,omitempty"`
	// MinBound and MaxBound clamp weights. If both are zero they are -10 and 10.
	MinBound float32 `json:"min_bound,omitempty" yaml:"min_bound,omitempty"`
	MaxBound float32 `json:"max_bound,omitempty" yaml:"max_bound,omitempty"`
	// Beta1, Beta2 and Epsilon are Adam's. The defaults are 0.9, 0.999 and 1e-8.
	Beta1   *float32 `json:"beta1,omitempty" yaml:"beta1,omitempty"`
	Beta2   *float32 `json:"beta2,omitempty" yaml:"beta2,omitempty"`
	Epsilon float32  `json:"epsilon,omitempty" yaml:"epsilon,omitempty"`
}

// SparseConfig describes a sparse table. A zero field takes its default. For zero
// itself, use a pointer to it or, in the other fields, [Zero].
type SparseConfig struct {
	// Dim is the length of an embedding, at most 16,384. The default is 8.
	Dim  int  `json:"dim,omitempty" yaml:"dim,omitempty"`
	Mode Mode `json:"mode,omitempty" yaml:"mode,omitempty"`
	// Seed and a row's key decide its starting weights.
	Seed uint64 `json:"seed,omitempty" yaml:"seed,omitempty"`
	// Trainers is the number that call PullGeo, at most 4,096. Geo mode uses none
	// of the rules and thresholds below, and no other mode uses this field.
	Trainers int `json:"trainers,omitempty" yaml:"trainers,omitempty"`

	// Weight updates a row's scalar weight, and Embedding its vector.
	Weight    Rule `json:"weight,omitzero" yaml:"weight,omitempty"`
	Embedding Rule `json:"embedding,omitzero" yaml:"embedding,omitempty"`
	// EmbeddingThreshold is the score at which a row gets its embedding.
	EmbeddingThreshold float32 `json:"embedding_threshold,omitempty" yaml:"embedding_threshold,omitempty"`
	// A score is NonClickCoeff*(show-click) + ClickCoeff*click. The defaults are 0.1 and 1.
	NonClickCoeff *float32 `json:"non_click_coeff,omitempty" yaml:"non_click_coeff,omitempty"`
	ClickCoeff    *float32 `json:"click_coeff,omitempty" yaml:"click_coeff,omitempty"`
	// OmitCounts leaves show and click out of a pull.
	OmitCounts bool `json:"omit_counts,omitempty" yaml:"omit_counts,omitempty"`
	// NoShowScale stops the AdaGrad rules from dividing gradients by the pushed show.
	NoShowScale bool `json:"no_show_scale,omitempty" yaml:"no_show_scale,omitempty"`
	// RandomWeight starts the scalar weight at a random value instead of 0.
	RandomWeight bool `json:"random_weight,omitempty" yaml:"random_weight,omitempty"`

	// Shrink multiplies show and click by DecayRate (default 1), then deletes rows
	// that score below DeleteThreshold or were unseen for more than
	// DeleteAfterUnseenDays (default 30).
	DecayRate             float32 `json:"decay_rate,omitempty" yaml:"decay_rate,omitempty"`
	DeleteThreshold       float32 `json:"delete_threshold,omitempty" yaml:"delete_threshold,omitempty"`
	DeleteAfterUnseenDays *int    `json:"delete_after_unseen_days,omitempty" yaml:"delete_after_unseen_days,omitempty"`

	// An export holds rows that score at least BaseThreshold and were unseen for at
	// most DeltaKeepDays (default 16). A delta export also needs them to have
	// gained DeltaThreshold since they were last exported.
	BaseThreshold  float32 `json:"base_threshold,omitempty" yaml:"base_threshold,omitempty"`
	DeltaThreshold float32 `json:"delta_threshold,omitempty" yaml:"delta_threshold,omitempty"`
	DeltaKeepDays  *int    `json:"delta_keep_days,omitempty" yaml:"delta_keep_days,omitempty"`

	// AdmitAfter, if set, is how many shows a key needs since the last shrink for a push to
	// create its row. Until then its pushes are only counted.
	AdmitAfter int `json:"admit_after,omitempty" yaml:"admit_after,omitempty"`

	// Memory, if set, is the budget in bytes for one server's rows. Those that do not fit go
	// to the Disk or, without one, are refused with ErrFull. Both apply in Geo mode too.
	// Results do not depend on them, and checkpoints do not record them.
	Memory int64 `json:"-" yaml:"-"`
	Disk   Disk  `json:"-" yaml:"-"`
}

// copyOr returns a pointer of its own to *p or, if p is nil, to fallback.
func copyOr[T any](p *T, fallback T) *T {
	if p != nil {
		return new(*p)
	}
	return &fallback
}

func (r Rule) withDefaults() Rule {
	r.Kind = cmp.Or(r.Kind, AdaGradRule)
	if r.Kind == AdamRule {
		r.LearningRate = cmp.Or(r.LearningRate, 0.001)
	}
	r.LearningRate = cmp.Or(r.LearningRate, 0.05)
	r.InitialG2Sum = copyOr(r.InitialG2Sum, 3)
	r.InitialRange = copyOr(r.InitialRange, 1e-4)
	if r.MinBound == 0 && r.MaxBound == 0 {
		r.MinBound, r.MaxBound = -10, 10
	}
	r.Beta1, r.Beta2 = copyOr(r.Beta1, 0.9), copyOr(r.Beta2, 0.999)
	r.Epsilon = cmp.Or(r.Epsilon, 1e-8)
	return r
}

// WithDefaults returns a copy of c with every default filled in.
func (c SparseConfig) WithDefaults() SparseConfig {
	c.Dim = cmp.Or(c.Dim, 8)
	c.Mode = cmp.Or(c.Mode, Async)
	c.Weight, c.Embedding = c.Weight.withDefaults(), c.Embedding.withDefaults()
	c.NonClickCoeff, c.ClickCoeff = copyOr(c.NonClickCoeff, 0.1), copyOr(c.ClickCoeff, 1)
	c.DecayRate = cmp.Or(c.DecayRate, 1)
	c.DeleteAfterUnseenDays = copyOr(c.DeleteAfterUnseenDays, 30)
	c.DeltaKeepDays = copyOr(c.DeltaKeepDays, 16)
	return c
}

func (r Rule) validate(name string) error {
	if valueOf(r.MinBound) >= valueOf(r.MaxBound) {
		return fmt.Errorf("%s.min_bound is %v, want less than max_bound, %v", name, r.MinBound, r.MaxBound)
	}
	return cmp.Or(
		checkOneOf(name+".kind", r.Kind, NaiveRule, AdaGradRule, StdAdaGradRule, AdamRule),
		checkNonNegative(name+".learning_rate", r.LearningRate),
		checkNonNegative(name+".initial_g2sum", *r.InitialG2Sum),
		checkNonNegative(name+".initial_range", *r.InitialRange),
		checkFinite(name+".min_bound", r.MinBound),
		checkFinite(name+".max_bound", r.MaxBound),
		checkDecay(name+".beta1", *r.Beta1),
		checkDecay(name+".beta2", *r.Beta2),
		checkEpsilon(name+".epsilon", r.Epsilon),
	)
}

// Validate reports the first setting that is out of range.
func (c SparseConfig) Validate() error {
	c = c.WithDefaults()
	if c.Mode == Geo && (c.Weight.LearningRate == Zero || c.Embedding.LearningRate == Zero) {
		return errors.New("a learning_rate of 0 cannot freeze a geo table, which adds what is pushed")
	}
	return cmp.Or(
		checkRange("dim", c.Dim, 1, maxDim),
		checkOneOf("mode", c.Mode, Async, Sync, Geo),
		checkRange("trainers", c.Trainers, 0, maxGeoTrainers),
		c.Weight.validate("weight"),
		c.Embedding.validate("embedding"),
		checkFinite("embedding_threshold", c.EmbeddingThreshold),
		checkFinite("non_click_coeff", *c.NonClickCoeff),
		checkFinite("click_coeff", *c.ClickCoeff),
		checkRange("decay_rate", c.DecayRate, 0, 1),
		checkFinite("delete_threshold", c.DeleteThreshold),
		checkRange("delete_after_unseen_days", *c.DeleteAfterUnseenDays, 0, math.MaxInt32),
		checkFinite("base_threshold", c.BaseThreshold),
		checkFinite("delta_threshold", c.DeltaThreshold),
		checkRange("delta_keep_days", *c.DeltaKeepDays, 0, math.MaxInt32),
		checkRange("admit_after", c.AdmitAfter, 0, 1<<24),
		c.validateBudget(),
	)
}

var ruleKinds = map[RuleKind]rowrule.Kind{
	NaiveRule: rowrule.Naive, AdaGradRule: rowrule.AdaGrad, StdAdaGradRule: rowrule.StdAdaGrad, AdamRule: rowrule.Adam,
}

// arithmetic needs the defaults filled in.
func (r Rule) arithmetic() rowrule.Rule {
	return rowrule.Rule{
		Kind: ruleKinds[r.Kind], LearningRate: valueOf(r.LearningRate),
		InitialG2Sum: *r.InitialG2Sum, InitialRange: *r.InitialRange,
		MinBound: valueOf(r.MinBound), MaxBound: valueOf(r.MaxBound),
		Beta1: *r.Beta1, Beta2: *r.Beta2, Epsilon: r.Epsilon,
	}
}

// describeShape describes what decides the meaning of a row's floats.
func (c SparseConfig) describeShape() string {
	if c.Mode == Geo {
		return fmt.Sprintf("geo table of dim %d", c.Dim)
	}
	return fmt.Sprintf("sparse table of dim %d (%s weight, %s embedding)", c.Dim, c.Weight.Kind, c.Embedding.Kind)
}

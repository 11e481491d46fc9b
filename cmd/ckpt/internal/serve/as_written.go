package serve

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ckpt/ckpt/ps"
)

// written is one mapping of the file. It keeps what decoding into a struct loses: whether a
// zero was written or left out, and the fraction of a number.
type written map[string]any

// takeAsWritten corrects c, which was decoded from text, to mean what the text says.
func (c *Config) takeAsWritten(text []byte) error {
	var top written
	var tables struct{ Dense, Sparse map[string]written }
	if err := cmp.Or(yaml.Unmarshal(text, &top), yaml.Unmarshal(text, &tables)); err != nil {
		return err
	}
	err := cmp.Or(
		top.checkWholeNumbers(reflect.TypeFor[Config]()),
		top.refuseZero("trainers", c.Trainers == 0),
		top.refuseZero("max_chain", c.MaxChain == 0),
		top.refuseZero("timeout", c.Timeout == 0),
		top.refuseZero("stuck_after", c.StuckAfter == 0),
		top.refuseZero("follow_interval", c.FollowInterval == 0),
	)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(c.Dense)) {
		table := c.Dense[name]
		if err := tables.Dense[name].correctDense(&table); err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
		c.Dense[name] = table
	}
	for _, name := range slices.Sorted(maps.Keys(c.Sparse)) {
		table := c.Sparse[name]
		if err := tables.Sparse[name].correctSparse(&table.SparseConfig); err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
		c.Sparse[name] = table
	}
	return nil
}

func (w written) correctDense(c *ps.DenseConfig) error {
	c.Mode, c.Optimizer = lowerCase(c.Mode), lowerCase(c.Optimizer)
	w.keepZero("learning_rate", &c.LearningRate)
	w.keepZero("moment_decay", &c.MomentDecay)
	w.keepZero("ada_decay", &c.AdaDecay)
	w.keepZero("ada_epsilon", &c.AdaEpsilon)
	return w.checkWholeNumbers(reflect.TypeFor[ps.DenseConfig]())
}

func (w written) correctSparse(c *ps.SparseConfig) error {
	c.Mode = lowerCase(c.Mode)
	w.keepZero("decay_rate", &c.DecayRate)
	return cmp.Or(
		w.checkWholeNumbers(reflect.TypeFor[ps.SparseConfig]()),
		w.refuseZero("dim", c.Dim == 0),
		w.correctRule("weight", &c.Weight),
		w.correctRule("embedding", &c.Embedding),
	)
}

func (w written) correctRule(name string, r *ps.Rule) error {
	rule, _ := w[name].(written)
	r.Kind = lowerCase(r.Kind)
	rule.keepZero("learning_rate", &r.LearningRate)
	rule.keepZero("epsilon", &r.Epsilon)
	if rule["min_bound"] != nil || rule["max_bound"] != nil {
		defaults := ps.SparseConfig{}.WithDefaults().Weight
		if rule["min_bound"] == nil {
			r.MinBound = defaults.MinBound
		}
		if rule["max_bound"] == nil {
			r.MaxBound = defaults.MaxBound
		}
		if r.MinBound == 0 && r.MaxBound == 0 {
			return errors.New(name + ".min_bound is 0, want less than max_bound, 0")
		}
	}
	if r.InitialG2Sum != nil && *r.InitialG2Sum == 0 && r.Kind != ps.NaiveRule && r.Kind != ps.AdamRule {
		return errors.New(name + ".initial_g2sum is 0, which makes a row's first step 0/0; want more than 0")
	}
	return nil
}

func lowerCase[T ~string](name T) T { return T(strings.ToLower(strings.TrimSpace(string(name)))) }

func (w written) keepZero(key string, setting *float32) {
	if w[key] != nil && *setting == 0 {
		*setting = ps.Zero
	}
}

func (w written) refuseZero(key string, isZero bool) error {
	if w[key] != nil && isZero {
		return fmt.Errorf("%s is %v, want more than 0; leave it out for the default", key, w[key])
	}
	return nil
}

// checkWholeNumbers refuses a fraction for any integer field of the struct.
func (w written) checkWholeNumbers(settings reflect.Type) error {
	for field := range settings.Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		kind := field.Type
		if kind.Kind() == reflect.Pointer {
			kind = kind.Elem()
		}
		number, isFloat := w[key].(float64)
		isInteger := reflect.Zero(kind).CanInt() || reflect.Zero(kind).CanUint()
		if isInteger && isFloat && (number != math.Trunc(number) || math.Abs(number) > 1<<53) {
			return fmt.Errorf("%s is %v, want a whole number", key, number)
		}
	}
	return nil
}

package gpu

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// applySettings returns the table's rule, with the settings in place of its own.
func applySettings(rule rowrule.CTR, settings map[string]float32) (rowrule.CTR, error) {
	fields := map[string]*float32{
		"nonclk_coeff":         &rule.NonClickCoeff,
		"clk_coeff":            &rule.ClickCoeff,
		"mf_create_thresholds": &rule.EmbeddingThreshold,
	}
	for prefix, r := range map[string]*rowrule.Rule{"": &rule.Weight, "mf_": &rule.Embedding} {
		fields[prefix+"learning_rate"] = &r.LearningRate
		fields[prefix+"initial_g2sum"] = &r.InitialG2Sum
		fields[prefix+"initial_range"] = &r.InitialRange
		fields[prefix+"min_bound"] = &r.MinBound
		fields[prefix+"max_bound"] = &r.MaxBound
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		value := settings[name]
		if fields[name] == nil {
			return rule, fmt.Errorf("unknown setting %q; the settings are %s", name, strings.Join(slices.Sorted(maps.Keys(fields)), ", "))
		}
		if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
			return rule, fmt.Errorf("%s is %v, but must be finite", name, value)
		}
		*fields[name] = value
	}
	if rowrule.Largest([]float32{rule.NonClickCoeff, rule.ClickCoeff}) > rowrule.MaxFactor {
		return rule, fmt.Errorf("nonclk_coeff (%v) or clk_coeff (%v) could make a score overflow", rule.NonClickCoeff, rule.ClickCoeff)
	}
	return rule, errors.Join(checkRule("", rule.Weight), checkRule("mf_", rule.Embedding))
}

func checkRule(prefix string, r rowrule.Rule) error {
	switch {
	case r.MinBound >= r.MaxBound:
		return fmt.Errorf("%smin_bound (%v) must be below %smax_bound (%v)", prefix, r.MinBound, prefix, r.MaxBound)
	case r.InitialG2Sum <= 0:
		return fmt.Errorf("%sinitial_g2sum (%v) must be positive", prefix, r.InitialG2Sum)
	case r.LearningRate < 0:
		return fmt.Errorf("%slearning_rate (%v) must not be negative", prefix, r.LearningRate)
	case r.InitialRange < 0:
		return fmt.Errorf("%sinitial_range (%v) must not be negative", prefix, r.InitialRange)
	}
	return nil
}

package serve

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/ps"
)

// readTable returns the settings that table t of a file ends up with.
func readTable(t *testing.T, text string) (any, error) {
	config, err := ReadConfig(write(t, text))
	if err != nil {
		return nil, err
	}
	if dense, isDense := config.Dense["t"]; isDense {
		return dense.WithDefaults(), dense.Validate()
	}
	return config.Sparse["t"].WithDefaults(), config.Sparse["t"].Validate()
}

// Fields are found by reflection, so that a new setting is held to this too.
func TestEveryNumberIsTakenAsWrittenOrRefused(t *testing.T) {
	for layout, part := range map[string]func(table any) any{
		"dense: {t: {size: 1, optimizer: adam_d2sum, %s}}": func(table any) any { return table },
		"sparse: {t: {%s}}":              func(table any) any { return table },
		"sparse: {t: {weight: {%s}}}":    func(table any) any { return table.(ps.SparseConfig).Weight },
		"sparse: {t: {embedding: {%s}}}": func(table any) any { return table.(ps.SparseConfig).Embedding },
	} {
		plain, err := readTable(t, fmt.Sprintf(layout, ""))
		require.NoError(t, err)
		for field, value := range reflect.ValueOf(part(plain)).Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
			value = reflect.Indirect(value)
			if key == "-" || !value.CanInt() && !value.CanUint() && !value.CanFloat() {
				continue
			}
			for _, number := range []float64{0, 0.5, 8.75} {
				text := fmt.Sprintf(layout, fmt.Sprint(key, ": ", number))
				table, err := readTable(t, text)
				if err != nil {
					require.ErrorContains(t, err, key, text)
					continue
				}
				got := reflect.Indirect(reflect.ValueOf(part(table)).FieldByName(field.Name))
				require.InDelta(t, number, got.Convert(reflect.TypeFor[float64]()).Float(), float64(ps.Zero), text)
			}
		}
	}
}

func TestSettingsAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]ps.SparseConfig{
		"sparse: {t: {mode: SYNC, dim: 4.0, weight: {kind: Adam}}}":         {Mode: ps.Sync, Dim: 4, Weight: ps.Rule{Kind: ps.AdamRule}},
		"sparse: {t: {weight: {min_bound: 0}, embedding: {max_bound: 5}}}":  {Weight: ps.Rule{MaxBound: 10}, Embedding: ps.Rule{MinBound: -10, MaxBound: 5}},
		"sparse: {a: &a {weight: {learning_rate: 0}}, t: {<<: *a, dim: 2}}": {Dim: 2, Weight: ps.Rule{LearningRate: ps.Zero}},
		`{"sparse": {"t": {"decay_rate": 0.0, "dim": null}}}`:               {DecayRate: ps.Zero},
	} {
		got, err := readTable(t, text)
		require.NoError(t, err, text)
		require.Equal(t, want.WithDefaults(), got, text)
	}
	for text, message := range map[string]string{
		"sparse: {t: {dim: 8.7}}":                                 `table "t": dim is 8.7, want a whole number`,
		"dense: {t: {size: 2.5}}":                                 "size is 2.5",
		"sparse: {t: {weight: {min_bound: 0, max_bound: 0}}}":     "weight.min_bound is 0",
		"sparse: {t: {weight: {initial_g2sum: 0}}}":               "0/0",
		"sparse: {t: {embedding: {epsilon: 0}}}":                  "0/0",
		"sparse: {t: {mode: geo, weight: {learning_rate: 0}}}":    "cannot freeze",
		"dense: {t: {size: 1, optimizer: SUM, learning_rate: 0}}": "cannot freeze",
		"sparse: {t: {learning_rate: 0}}":                         `line 1: "learning_rate" belongs under the table's weight or embedding`,
		"sparse: {t: {weight: {lr: 1}}}":                          `unknown key "lr"; the keys here are kind, learning_rate,`,
		"sparse: {t: {Dim: 1}}":                                   `unknown key "Dim"; the keys here are dim, mode,`,
		"sparse: {t: {weight: adam}}":                             "found the text `adam`, want keys with values, such as {kind: adam}",
		`sparse: {t: {dim: "8"}}`:                                 "found the text `8`, want a whole number",
		"keep: 3":                                                 "found `3`, want keys with values, such as {last: 3}",
		"timeout: 30":                                             "found `30`, want a time with its unit",
		"trainers: 1.5":                                           "trainers is 1.5",
		"trainers: 0":                                             "trainers is 0",
		"max_chain: 0":                                            "max_chain is 0",
		"timeout: 0s":                                             "timeout is 0s",
		"stuck_after: 0s":                                         "stuck_after is 0s",
		"follow_interval: 0s":                                     "follow_interval is 0s",
	} {
		_, err := readTable(t, text)
		require.ErrorContains(t, err, message, text)
	}
}

// Package trainstatus records where training stands, so that a restarted job
// neither repeats nor skips a batch.
package trainstatus

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"unicode/utf8"
)

// A Status is a point in a training run. The zero value is the start. It
// survives JSON exactly.
type Status struct {
	// Epoch counts completed epochs, so it also numbers the current one from 0.
	Epoch int64 `json:"epoch"`
	// Step counts completed steps.
	Step int64 `json:"step"`
	// Examples counts the examples seen in all epochs.
	Examples int64 `json:"examples"`
	// Position is where the next batch starts within the epoch, in the trainer's unit.
	Position int64 `json:"position"`
	// RNG is the random generator's state, such as rand.PCG marshals.
	RNG []byte `json:"rng,omitempty"`
	// Metrics can rank checkpoints for retention.
	Metrics Metrics `json:"metrics,omitempty"`
	// Labels are free text.
	Labels map[string]string `json:"labels,omitempty"`
}

// Equal reports whether s and other are the same point. NaN equals NaN, and
// empty equals nil.
func (s Status) Equal(other Status) bool {
	sameValue := func(a, b float64) bool { return a == b || math.IsNaN(a) && math.IsNaN(b) }
	return s.Epoch == other.Epoch && s.Step == other.Step &&
		s.Examples == other.Examples && s.Position == other.Position &&
		bytes.Equal(s.RNG, other.RNG) &&
		maps.EqualFunc(s.Metrics, other.Metrics, sameValue) &&
		maps.Equal(s.Labels, other.Labels)
}

// Clone returns a copy that shares no memory with s.
func (s Status) Clone() Status {
	s.RNG, s.Metrics, s.Labels = slices.Clone(s.RNG), maps.Clone(s.Metrics), maps.Clone(s.Labels)
	return s
}

// Validate refuses text that is not UTF-8, which JSON would silently alter.
func (s Status) Validate() error {
	texts := slices.Collect(maps.Keys(s.Metrics))
	for key, value := range s.Labels {
		texts = append(texts, key, value)
	}
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return fmt.Errorf("train status: %q is not valid UTF-8", text)
		}
	}
	return nil
}

// Metrics are named measurements. In JSON, values that are not finite are the
// strings "NaN", "+Inf" and "-Inf".
type Metrics map[string]float64

// MarshalJSON implements [json.Marshaler].
func (m Metrics) MarshalJSON() ([]byte, error) {
	values := make(map[string]any, len(m))
	for name, value := range m {
		values[name] = value
		if math.IsNaN(value) || math.IsInf(value, 0) {
			values[name] = fmt.Sprint(value)
		}
	}
	return json.Marshal(values)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (m *Metrics) UnmarshalJSON(data []byte) error {
	var values map[string]json.RawMessage
	if err := json.Unmarshal(data, &values); err != nil {
		return err
	}
	*m = make(Metrics, len(values))
	for name, text := range values {
		value, err := strconv.ParseFloat(string(bytes.Trim(text, `"`)), 64)
		if err != nil {
			return fmt.Errorf("metric %q is not a number", name)
		}
		(*m)[name] = value
	}
	return nil
}

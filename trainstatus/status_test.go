package trainstatus_test

import (
	"encoding/json"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/trainstatus"
)

func extreme() trainstatus.Status {
	return trainstatus.Status{
		Epoch: 2, Step: math.MaxInt64, Examples: 1<<53 + 1, Position: math.MinInt64, RNG: []byte{0, 255},
		Metrics: map[string]float64{"nan": math.NaN(), "up": math.Inf(1), "down": math.Inf(-1), "tiny": 5e-324, "third": 1.0 / 3},
		Labels:  map[string]string{"note": "a\x1b[0m\n<é>"},
	}
}

func TestJSONIsExact(t *testing.T) {
	data, err := json.Marshal(extreme())
	require.NoError(t, err)
	var got trainstatus.Status
	require.NoError(t, json.Unmarshal(data, &got))
	require.True(t, got.Equal(extreme()), "%+v", got)
}

func TestEqualSeesEveryFieldOfAClone(t *testing.T) {
	for i, change := range []func(*trainstatus.Status){
		func(s *trainstatus.Status) { s.Epoch++ },
		func(s *trainstatus.Status) { s.Step-- },
		func(s *trainstatus.Status) { s.Examples++ },
		func(s *trainstatus.Status) { s.Position++ },
		func(s *trainstatus.Status) { s.RNG[0]++ },
		func(s *trainstatus.Status) { s.Metrics["nan"] = 0 },
		func(s *trainstatus.Status) { s.Labels["note"] = "" },
	} {
		original := extreme()
		changed := original.Clone()
		change(&changed)
		require.False(t, original.Equal(changed), "change %d", i)
	}
}

func TestTextThatJSONWouldAlterIsRefused(t *testing.T) {
	require.NoError(t, extreme().Validate())
	require.ErrorContains(t, trainstatus.Status{Labels: map[string]string{"k": "\xff"}}.Validate(), "UTF-8")
}

func ExampleStatus() {
	data, _ := json.Marshal(trainstatus.Status{Step: 100, Metrics: map[string]float64{"loss": math.NaN()}})
	fmt.Println(string(data))
	// Output: {"epoch":0,"step":100,"examples":0,"position":0,"metrics":{"loss":"NaN"}}
}

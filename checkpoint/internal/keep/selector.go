package keep

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A Selector is what the text of a checkpoint.Selector says.
type Selector struct {
	Number, Step              int64
	Metric                    string
	ByStep, Maximize, Healthy bool
}

// ParseSelector is checkpoint.ParseSelector.
func ParseSelector(text string) (Selector, error) {
	key, value, hasValue := strings.Cut(text, "=")
	key, value = strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value)
	switch {
	case key == "latest" && !hasValue:
		return Selector{}, nil
	case key == "healthy" && !hasValue:
		return Selector{Healthy: true}, nil
	case key == "step":
		step, err := strconv.ParseInt(value, 10, 64)
		if err != nil {
			return Selector{}, fmt.Errorf("%q does not name a step; write it as step=1000", text)
		}
		return Selector{ByStep: true, Step: step}, nil
	case key == "best":
		metric, maximize, err := ParseScore(value)
		if err != nil {
			return Selector{}, fmt.Errorf("%q does not say what is best; write it as best=METRIC:min or best=METRIC:max", text)
		}
		return Selector{Metric: metric, Maximize: maximize}, nil
	}
	n, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(key, format.CheckpointPrefix), "/"), 10, 64)
	if err != nil || n < 1 || hasValue {
		return Selector{}, fmt.Errorf("%q is not a checkpoint number, which start at 1, nor latest, healthy, step=STEP or best=METRIC:min|max", text)
	}
	return Selector{Number: n}, nil
}

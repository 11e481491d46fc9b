package keep

import (
	"errors"
	"strconv"
	"strings"
)

// ParseCount refuses zero, which would turn a rule off without a word. It reads base 10 only,
// so that a zero-padded step is not octal.
func ParseCount[T int | int64](text string) (T, error) {
	count, err := strconv.ParseInt(text, 10, 64)
	if err != nil || count < 1 {
		return 0, errors.New("it must be a whole number, 1 or more")
	}
	return T(count), nil
}

// ParseScore reads NAME:min or NAME:max.
func ParseScore(text string) (metric string, maximize bool, err error) {
	at := strings.LastIndex(text, ":")
	metric, direction := strings.TrimSpace(text[:max(at, 0)]), strings.ToLower(strings.TrimSpace(text[at+1:]))
	if metric == "" || direction != "min" && direction != "max" {
		return "", false, errors.New("write it as NAME:min or NAME:max")
	}
	return metric, direction == "max", nil
}

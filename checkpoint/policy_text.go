package checkpoint

import (
	"errors"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/internal/age"
)

// Set sets one rule from text, as the command's flags, a server's file and Python all give
// it. The names are last, best, best_by, unscored, every and within. Call Validate after the last.
func (p *Policy) Set(name, text string) (err error) {
	text = strings.TrimSpace(text)
	switch name {
	case "last":
		p.Last, err = parseCount[int](text)
	case "best":
		p.Best, err = parseCount[int](text)
	case "best_by":
		p.BestBy, p.Maximize, err = parseScore(text)
	case "unscored":
		p.Unscored, err = parseCount[int](text)
	case "every":
		p.Every, err = parseCount[int64](text)
	case "within":
		p.Within, err = age.Parse(text)
	default:
		err = errors.New("the keep rules are last, best, best_by, unscored, every and within")
	}
	return err
}

// parseCount refuses zero, which would turn a rule off without a word. It reads base 10 only,
// so that a zero-padded step is not octal.
func parseCount[T int | int64](text string) (T, error) {
	count, err := strconv.ParseInt(text, 10, 64)
	if err != nil || count < 1 {
		return 0, errors.New("it must be a whole number, 1 or more")
	}
	return T(count), nil
}

// parseScore reads NAME:min or NAME:max.
func parseScore(text string) (metric string, maximize bool, err error) {
	at := strings.LastIndex(text, ":")
	metric, direction := strings.TrimSpace(text[:max(at, 0)]), strings.ToLower(strings.TrimSpace(text[at+1:]))
	if metric == "" || direction != "min" && direction != "max" {
		return "", false, errors.New("write it as NAME:min or NAME:max")
	}
	return metric, direction == "max", nil
}

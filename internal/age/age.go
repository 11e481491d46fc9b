// Package age reads the age of a checkpoint, as flags and configuration files give it.
package age

import (
	"errors"
	"strings"
	"time"
)

// Parse takes a duration, or a number of days. It refuses zero, which would turn a rule off without a word.
func Parse(text string) (time.Duration, error) {
	count, inDays := strings.CutSuffix(text, "d")
	if inDays {
		text = count + "h"
	}
	age, err := time.ParseDuration(text)
	if err != nil || age <= 0 || inDays && (age > 100_000*time.Hour || strings.ContainsAny(count, "hms")) {
		return 0, errors.New("write a positive duration, such as 90m, 12h or 7d")
	}
	if inDays {
		age *= 24
	}
	return age, nil
}

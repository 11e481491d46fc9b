// Package age reads the age of a checkpoint, as flags and configuration files give it.
package age

import (
	"errors"
	"strings"
	"time"
)

// ErrSyntax says how to write an age.
var ErrSyntax = errors.New("write a positive duration, such as 90m, 12h or 7d")

// Parse takes a duration, or a number of days. Zero is allowed.
func Parse(text string) (time.Duration, error) {
	count, inDays := strings.CutSuffix(text, "d")
	if inDays {
		text = count + "h"
	}
	age, err := time.ParseDuration(text)
	if err != nil || age < 0 || inDays && (age > 100_000*time.Hour || strings.ContainsAny(count, "hms")) {
		return 0, ErrSyntax
	}
	if inDays {
		age *= 24
	}
	return age, nil
}

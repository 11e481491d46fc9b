// Package calendar turns dates into days since 1970, by which sparse tables age.
package calendar

import (
	"fmt"
	"strconv"
	"time"
)

const (
	secondsPerDay = 24 * 60 * 60
	lastDay       = 2_932_896 // 9999-12-31
)

// DayOf returns the day of the date that t has in its own time zone.
func DayOf(t time.Time) (int, error) {
	year, month, day := t.Date()
	if year < 1970 || year > 9999 {
		return 0, fmt.Errorf("%s is not a date between 1970 and 9999", t.Format(time.DateOnly))
	}
	return int(time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix() / secondsPerDay), nil
}

// DateOf undoes DayOf.
func DateOf(day int64) time.Time { return time.Unix(day*secondsPerDay, 0).UTC() }

// Interpret returns the day that n stands for: n itself, or the date that it spells as
// YYYYMMDD. No number is both.
func Interpret(n int) (int, error) {
	if n <= lastDay {
		return n, nil
	}
	date, err := time.Parse("20060102", strconv.Itoa(n))
	if err != nil {
		return 0, fmt.Errorf("day %d is neither a count of days since 1970 nor a date written as YYYYMMDD", n)
	}
	return DayOf(date)
}

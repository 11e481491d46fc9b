package tableformat

import "github.com/ckpt/ckpt/internal/calendar"

// Dates are a table's days since 1970, each nil until it is known.
type Dates struct {
	Day      *int `json:"day,omitempty"`       // that the rows have aged to
	EndedDay *int `json:"ended_day,omitempty"` // the last that EndDay ended
}

// LatestDates returns the latest dates that any server was told.
func LatestDates(chains [][]*Layer) (latest Dates) {
	for _, chain := range chains {
		newest := chain[len(chain)-1]
		latest = Dates{laterDay(latest.Day, newest.Day), laterDay(latest.EndedDay, newest.EndedDay)}
	}
	return latest
}

// laterDay interprets stored, which earlier releases kept as SetDay got it.
func laterDay(latest, stored *int) *int {
	if stored == nil {
		return latest
	}
	day, err := calendar.Interpret(*stored)
	if err != nil || latest != nil && *latest >= day {
		return latest
	}
	return &day
}

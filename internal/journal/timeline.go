package journal

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"time"

	"github.com/dustin/go-humanize"
)

//go:embed timeline.svg.tmpl
var timelineText string

var timeline = template.Must(template.New("timeline").Parse(timelineText))

// The plot's edges in the picture.
const left, right, top, bottom = 80.0, 770.0, 60.0, 330.0

type (
	place struct{ X, Y float64 }
	line  struct{ From, To place }
	tick  struct {
		At    float64
		Label string
	}
)

// A picture is what the template draws.
type picture struct {
	Title, Summary, TimeUnit  string
	TimeTicks, StepTicks      []tick
	Trained, Down, RolledBack []line
	Saves, Kills, Stops       []place

	began         time.Time
	span          time.Duration
	lowest, steps int64
}

// DrawTimeline writes an SVG picture of step against time. The Report must have a Life.
func (r Report) DrawTimeline(w io.Writer, title string) error {
	p := newPicture(r)
	p.Title = title
	p.Summary = fmt.Sprintf("%d starts, %s steps redone, goodput %.1f%%", r.Starts, humanize.Comma(r.StepsRedone), 100*r.Goodput())
	for i, life := range r.Lives {
		p.addLife(life)
		if i+1 < len(r.Lives) {
			p.Down = append(p.Down, line{p.place(life.Last), p.place(r.Lives[i+1].First)})
		}
	}
	return timeline.Execute(w, p)
}

func newPicture(r Report) *picture {
	p := &picture{began: r.Lives[0].First.Time, span: time.Millisecond, lowest: math.MaxInt64}
	var highest int64
	for _, life := range r.Lives {
		p.span, p.lowest, highest = max(p.span, life.Last.Time.Sub(p.began)), min(p.lowest, life.Lowest), max(highest, life.Last.Step)
		for _, mark := range life.Marks {
			highest = max(highest, mark.Step)
		}
	}
	p.steps = max(1, highest-p.lowest)

	unit := time.Second
	p.TimeUnit = "seconds"
	for _, larger := range []struct {
		name string
		unit time.Duration
	}{{"minutes", time.Minute}, {"hours", time.Hour}, {"days", 24 * time.Hour}} {
		if p.span >= 3*larger.unit {
			p.TimeUnit, unit = larger.name, larger.unit
		}
	}
	units := p.span.Seconds() / unit.Seconds()
	for _, at := range roundNumbers(0, units, 0) {
		p.TimeTicks = append(p.TimeTicks, tick{scale(at/units, left, right), humanize.FtoaWithDigits(at, 4)})
	}
	for _, at := range roundNumbers(float64(p.lowest), float64(p.lowest+p.steps), 1) {
		p.StepTicks = append(p.StepTicks, tick{p.place(Point{int64(at), p.began}).Y, humanize.Comma(int64(at))})
	}
	return p
}

func (p *picture) addLife(life Life) {
	at := p.place(life.First)
	trainTo := func(to Point) {
		p.Trained, at = append(p.Trained, line{at, p.place(to)}), p.place(to)
	}
	for _, mark := range life.Marks {
		trainTo(mark.Point)
		if mark.BackTo == nil {
			p.Saves = append(p.Saves, at)
			continue
		}
		back := p.place(Point{*mark.BackTo, mark.Time})
		p.RolledBack, at = append(p.RolledBack, line{at, back}), back
	}
	trainTo(life.Last)
	switch life.Ending {
	case Killed, Failed:
		p.Kills = append(p.Kills, at)
	case Stopped, Left:
		p.Stops = append(p.Stops, at)
	}
}

func (p *picture) place(at Point) place {
	return place{
		scale(at.Time.Sub(p.began).Seconds()/p.span.Seconds(), left, right),
		scale(float64(at.Step-p.lowest)/float64(p.steps), bottom, top),
	}
}

func scale(share, from, to float64) float64 {
	return math.Round(10*(from+min(max(share, 0), 1)*(to-from))) / 10
}

// roundNumbers returns up to seven multiples of 1, 2 or 5 times a power of ten.
func roundNumbers(low, high, leastGap float64) (numbers []float64) {
	power := math.Pow(10, math.Floor(math.Log10((high-low)/6)))
	gap := 10 * power
	for _, factor := range []float64{5, 2, 1} {
		if (high-low)/(factor*power) <= 6 {
			gap = factor * power
		}
	}
	gap = max(gap, leastGap)
	for i := math.Ceil(low / gap); i*gap <= high && len(numbers) < 7; i++ {
		numbers = append(numbers, i*gap)
	}
	return numbers
}

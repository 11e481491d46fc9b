package rowrule

import "fmt"

// A Layout has the fields of ps.Layout, which explains them.
type Layout struct {
	Dim, PullWidth, PushWidth, RowWidth, WeightState, EmbeddingState int
}

// A Format is what a table's settings imply for each of its rows.
type Format struct {
	Layout
	Geo       bool
	PullStart int // where the pulled floats lie in a row
	CTR       CTR // zero in a geo table
}

// GeoFormat is the format of plain values, followed by the trainers' marks.
func GeoFormat(dim, trainers int) *Format {
	markWidth := (trainers + marksPerFloat - 1) / marksPerFloat
	return &Format{Geo: true, Layout: Layout{Dim: dim, PullWidth: dim, PushWidth: dim, RowWidth: dim + markWidth}}
}

// CTRFormat is the format of rows that follow ctr. With omitCounts, a pull lacks show and click.
func CTRFormat(ctr CTR, omitCounts bool) *Format {
	f := &Format{PullStart: Show, CTR: ctr}
	if omitCounts {
		f.PullStart = Weight
	}
	f.Layout = Layout{
		Dim: ctr.Dim, PullWidth: ctr.WeightState() - f.PullStart, PushWidth: PushEmbedding + ctr.Dim,
		RowWidth: ctr.RowWidth(), WeightState: ctr.WeightState(), EmbeddingState: ctr.EmbeddingState(),
	}
	return f
}

// Columns names each float of a whole row.
func (l Layout) Columns() []string {
	var names []string
	numbered := func(name string, end int) {
		for i := 0; len(names) < end; i++ {
			names = append(names, fmt.Sprintf("%s_%d", name, i))
		}
	}
	if l.WeightState == 0 {
		numbered("value", l.Dim)
		numbered("marks", l.RowWidth)
		return names
	}
	names = []string{"slot", "unseen_days", "delta_score", "dim", "show", "click", "weight"}
	numbered("embedding", l.WeightState)
	numbered("weight_state", l.EmbeddingState)
	numbered("embedding_state", l.RowWidth)
	return names
}

// Init turns a row of zeros into the new row of key.
func (f *Format) Init(key uint64, row []float32) {
	if !f.Geo {
		f.CTR.Init(key, row)
	}
}

// Score weighs the shows and clicks of a row.
func (f *Format) Score(row []float32) float32 { return f.CTR.Score(row[Show], row[Click]) }

// A geo row ends with one bit for each trainer that has yet to pull it, so
// snapshots keep the marks. They are packed into whole numbers that a float32
// holds exactly.
const marksPerFloat = 24

// SetMark sets or clears a trainer's mark, and reports whether that changed it.
func SetMark(marks []float32, trainer int, on bool) bool {
	if HasMark(marks, trainer) == on {
		return false
	}
	word := &marks[trainer/marksPerFloat]
	*word = float32(uint32(*word) ^ 1<<(trainer%marksPerFloat))
	return true
}

// HasMark reports whether a trainer has yet to pull the row.
func HasMark(marks []float32, trainer int) bool {
	return uint32(marks[trainer/marksPerFloat])&(1<<(trainer%marksPerFloat)) != 0
}

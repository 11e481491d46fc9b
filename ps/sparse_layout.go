package ps

import (
	"fmt"
	"math"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// Offsets in a whole row, outside Geo mode. The embedding is followed by
// optimizer state; see Layout.
const (
	RowSlot       = rowrule.Slot
	RowUnseenDays = rowrule.UnseenDays
	RowDeltaScore = rowrule.DeltaScore // score gained since the last export
	RowDim        = rowrule.Dim        // embedding values in use; 0 until it is created
	RowShow       = rowrule.Show
	RowClick      = rowrule.Click
	RowWeight     = rowrule.Weight
	RowEmbedding  = rowrule.Embedding
)

// Offsets in a push, outside Geo mode.
const (
	PushSlot      = rowrule.PushSlot
	PushShow      = rowrule.PushShow
	PushClick     = rowrule.PushClick
	PushWeight    = rowrule.PushWeight
	PushEmbedding = rowrule.PushEmbedding
)

// A Layout gives the floats per key in a sparse table's calls.
type Layout struct {
	// Dim is the length of the embedding.
	Dim int
	// PullWidth covers show and click (unless omitted), the weight and the
	// embedding. PushWidth covers slot, show, click and the gradients of the
	// weight and the embedding. In Geo mode both equal Dim.
	PullWidth, PushWidth int
	// RowWidth covers a whole row, with its optimizer state.
	RowWidth int
	// WeightState and EmbeddingState are the offsets of that state in a whole
	// row. Both are 0 in Geo mode.
	WeightState, EmbeddingState int
}

// Layout returns the layout of a table with this configuration.
func (c SparseConfig) Layout() Layout { return c.rowFormat().Layout }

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

// A rowFormat is what a configuration implies for each row.
type rowFormat struct {
	Layout
	geo       bool
	pullStart int // where the pulled floats lie in a row
	ctr       rowrule.CTR
}

func (c SparseConfig) rowFormat() rowFormat {
	c = c.WithDefaults()
	if c.Mode == Geo {
		markWidth := (c.Trainers + marksPerFloat - 1) / marksPerFloat
		return rowFormat{geo: true, Layout: Layout{Dim: c.Dim, PullWidth: c.Dim, PushWidth: c.Dim, RowWidth: c.Dim + markWidth}}
	}
	f := rowFormat{pullStart: RowShow, ctr: rowrule.CTR{
		Dim: c.Dim, Seed: c.Seed, Weight: c.Weight.arithmetic(), Embedding: c.Embedding.arithmetic(),
		NonClickCoeff: *c.NonClickCoeff, ClickCoeff: *c.ClickCoeff, EmbeddingThreshold: c.EmbeddingThreshold,
		ShowScale: !c.NoShowScale, RandomWeight: c.RandomWeight,
	}}
	if c.OmitCounts {
		f.pullStart = RowWeight
	}
	f.Layout = Layout{
		Dim: c.Dim, PullWidth: f.ctr.WeightState() - f.pullStart, PushWidth: PushEmbedding + c.Dim,
		RowWidth: f.ctr.RowWidth(), WeightState: f.ctr.WeightState(), EmbeddingState: f.ctr.EmbeddingState(),
	}
	return f
}

// init turns a row of zeros into the new row of key.
func (f *rowFormat) init(key uint64, row []float32) {
	if !f.geo {
		f.ctr.Init(key, row)
	}
}

func (f *rowFormat) score(row []float32) float32 { return f.ctr.Score(row[RowShow], row[RowClick]) }

func (f *rowFormat) checkPush(keys []uint64, gradients []float32) error {
	if err := checkValues("push", keys, gradients, f.PushWidth); err != nil {
		return err
	}
	if !f.ctr.ShowScale || !f.ctr.Weight.DividesByShow() && !f.ctr.Embedding.DividesByShow() {
		return nil
	}
	for i, key := range keys {
		if show := gradients[i*f.PushWidth+PushShow]; show <= 0 {
			return fmt.Errorf("push: show of key %d is %v, but AdaGrad divides by it, so it must be positive", key, show)
		}
	}
	return nil
}

// checkRows accepts any whole rows that training can produce. Those include
// optimizer state that has overflowed to infinity.
func (f *rowFormat) checkRows(what string, keys []uint64, rows []float32) error {
	if f.geo {
		return checkValues(what, keys, rows, f.RowWidth)
	}
	if err := checkWidth(what, keys, rows, f.RowWidth); err != nil {
		return err
	}
	for i, key := range keys {
		row := nth(rows, i, f.RowWidth)
		for j, x := range row {
			if !isFinite(x) && (j < f.WeightState || math.IsNaN(float64(x))) {
				return fmt.Errorf("%s: %s of key %d is %v, not finite", what, f.Columns()[j], key, x)
			}
		}
		if dim := row[RowDim]; dim < 0 || dim > float32(f.Dim) || dim != float32(int(dim)) {
			return fmt.Errorf("%s: dim of key %d is %v, want a whole number from 0 to %d", what, key, dim, f.Dim)
		}
	}
	return nil
}

// nth returns item i of a batch whose items have this width.
func nth(batch []float32, i, width int) []float32 { return batch[i*width : (i+1)*width] }

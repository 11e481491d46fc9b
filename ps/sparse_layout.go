package ps

import (
	"github.com/ckpt/ckpt/internal/rowrule"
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
func (c SparseConfig) Layout() Layout { return Layout(c.RowFormat().Layout) }

// RowFormat returns what the configuration implies for each row. It is for the other
// packages of this module.
func (c SparseConfig) RowFormat() *rowrule.Format {
	c = c.WithDefaults()
	if c.Mode == Geo {
		return rowrule.GeoFormat(c.Dim, c.Trainers)
	}
	return rowrule.CTRFormat(rowrule.CTR{
		Dim: c.Dim, Seed: c.Seed, Weight: c.Weight.arithmetic(), Embedding: c.Embedding.arithmetic(),
		NonClickCoeff: *c.NonClickCoeff, ClickCoeff: *c.ClickCoeff, EmbeddingThreshold: c.EmbeddingThreshold,
		ShowScale: !c.NoShowScale, RandomWeight: c.RandomWeight,
	}, c.OmitCounts)
}

// nth returns item i of a batch whose items have this width.
func nth(batch []float32, i, width int) []float32 { return batch[i*width : (i+1)*width] }

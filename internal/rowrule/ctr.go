package rowrule

// Offsets in a row. The embedding is followed by the state of the weight's rule
// and then by that of the embedding's.
const (
	Slot = iota
	UnseenDays
	DeltaScore
	Dim // embedding values in use; 0 until the embedding is created
	Show
	Click
	Weight
	Embedding
)

// Offsets in a push.
const (
	PushSlot = iota
	PushShow
	PushClick
	PushWeight
	PushEmbedding
)

// CTR is the behaviour of a click-through-rate row. No field has a default.
type CTR struct {
	Dim                       int // room for the embedding in a row
	Seed                      uint64
	Weight, Embedding         Rule
	NonClickCoeff, ClickCoeff float32
	EmbeddingThreshold        float32
	ShowScale                 bool // AdaGrad divides gradients by the pushed show
	RandomWeight              bool // the weight starts at a random value, not 0
}

// WeightState is the offset of the weight's optimizer state.
func (c *CTR) WeightState() int { return Embedding + c.Dim }

// EmbeddingState is the offset of the embedding's optimizer state.
func (c *CTR) EmbeddingState() int { return c.WeightState() + c.Weight.StateWidth(1) }

// RowWidth is the number of floats in a row.
func (c *CTR) RowWidth() int { return c.EmbeddingState() + c.Embedding.StateWidth(c.Dim) }

// Score weighs shows and clicks.
func (c *CTR) Score(show, click float32) float32 {
	return float32((show-click)*c.NonClickCoeff) + float32(click*c.ClickCoeff)
}

// Init makes row the new row of key, which has no embedding.
func (c *CTR) Init(key uint64, row []float32) {
	clear(row)
	row[Slot] = -1
	if c.RandomWeight {
		row[Weight] = c.Weight.InitialWeight(c.Seed, key, 0)
	}
	c.Weight.initState(row[c.WeightState():c.EmbeddingState()])
}

// CreateEmbedding gives row its initial embedding of dim values.
func (c *CTR) CreateEmbedding(key uint64, row []float32, dim int) {
	row[Dim] = float32(dim)
	for i := range dim {
		row[Embedding+i] = c.Embedding.InitialWeight(c.Seed, key, 1+i)
	}
	c.Embedding.initState(row[c.EmbeddingState():])
}

// Update applies one push to row. A push may carry fewer than c.Dim embedding
// gradients; an embedding that it creates is then that narrow. The gradient of
// the push that creates the embedding is discarded.
func (c *CTR) Update(key uint64, row, push []float32) {
	show, click := push[PushShow], push[PushClick]
	row[Slot] = push[PushSlot]
	row[UnseenDays] = 0
	row[DeltaScore] += c.Score(show, click)
	row[Show] += show
	row[Click] += click

	scale := float32(1)
	if c.ShowScale {
		scale = show
	}
	embeddingState := c.EmbeddingState()
	c.Weight.Update(row[Weight:Embedding], row[c.WeightState():embeddingState], push[PushWeight:], scale)

	gradient := push[PushEmbedding:]
	if dim := min(int(row[Dim]), len(gradient)); dim > 0 {
		c.Embedding.Update(row[Embedding:Embedding+dim], row[embeddingState:], gradient, scale)
	} else if row[Dim] == 0 && c.Score(row[Show], row[Click]) >= c.EmbeddingThreshold {
		c.CreateEmbedding(key, row, len(gradient))
	}
}

// Merge adds to row the changes that turned before into after, for a row that
// someone else has changed meanwhile. It may overwrite before.
func (c *CTR) Merge(key uint64, row, before, after []float32) {
	if after[Slot] != before[Slot] {
		row[Slot] = after[Slot]
	}
	if after[Show] != before[Show] || after[UnseenDays] != before[UnseenDays] {
		row[UnseenDays] = min(row[UnseenDays], after[UnseenDays])
	}
	for _, i := range []int{DeltaScore, Show, Click} {
		row[i] += after[i] - before[i]
	}
	weightState, embeddingState := c.WeightState(), c.EmbeddingState()
	c.Weight.mergeWeights(row[Weight:Embedding], before[Weight:], after[Weight:])
	c.Weight.mergeState(row[weightState:embeddingState], before[weightState:], after[weightState:])

	dim := int(after[Dim])
	if dim == 0 {
		return
	}
	// Whoever creates an embedding starts from the same values, so only the
	// training since then counts as a change.
	for _, r := range [][]float32{before, row} {
		if r[Dim] == 0 {
			c.CreateEmbedding(key, r, dim)
		}
	}
	dim = min(dim, int(row[Dim]))
	c.Embedding.mergeWeights(row[Embedding:Embedding+dim], before[Embedding:], after[Embedding:])
	c.Embedding.mergeState(row[embeddingState:], before[embeddingState:], after[embeddingState:])
}

func (r *Rule) mergeWeights(weights, before, after []float32) {
	for i := range weights {
		weights[i] = r.Clamp(weights[i] + (after[i] - before[i]))
	}
}

func (r *Rule) mergeState(state, before, after []float32) {
	squares, powers := 0, len(state) // where each kind of state starts
	if r.Kind == Adam {
		squares, powers = len(state)/2-1, len(state)-2
	}
	for i := range state {
		switch {
		case after[i] == before[i]:
		case i < squares:
			state[i] += after[i] - before[i]
		case i < powers:
			// Two decays of one second moment can add up to less than zero.
			state[i] = max(state[i]+(after[i]-before[i]), 0)
		case after[i] < before[i]:
			state[i] *= after[i] / before[i]
		}
	}
}

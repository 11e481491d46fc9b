package ps

import (
	"slices"

	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A rowConverter rewrites rows for other settings.
type rowConverter struct {
	from, to rowFormat
	// keepsAll means that rows stay as they are.
	keepsAll bool
	trainers int
	buffer   []float32
}

func newRowConverter(from, to SparseConfig) *rowConverter {
	from, to = from.WithDefaults(), to.WithDefaults()
	keepsAll := from.describeShape() == to.describeShape() && (to.Mode != Geo || from.Trainers == to.Trainers)
	return &rowConverter{from: from.rowFormat(), to: to.rowFormat(), keepsAll: keepsAll, trainers: to.Trainers}
}

// records returns memory that the next call reuses.
func (c *rowConverter) records(records []float32) []float32 {
	if c.keepsAll {
		return records
	}
	from, to := rowstore.KeyWidth+c.from.RowWidth, rowstore.KeyWidth+c.to.RowWidth
	count := len(records) / from
	c.buffer = slices.Grow(c.buffer[:0], count*to)[:count*to]
	clear(c.buffer)
	for i := range count {
		old, record := rowstore.Record(nth(records, i, from)), rowstore.Record(nth(c.buffer, i, to))
		copy(record, old[:rowstore.KeyWidth])
		c.convert(old.Key(), record.Row(), old.Row())
	}
	return c.buffer
}

// convert fills a row of zeros.
func (c *rowConverter) convert(key uint64, row, old []float32) {
	embedding := old[:c.from.Dim]
	if !c.from.geo {
		embedding = old[RowEmbedding:][:max(0, min(int(old[RowDim]), c.from.Dim))]
	}
	if c.to.geo {
		copy(row[:c.to.Dim], embedding)
		for trainer := range c.trainers {
			setMark(row[c.to.Dim:], trainer, true)
		}
		return
	}

	c.to.init(key, row)
	if !c.from.geo {
		copy(row[:RowEmbedding], old)
		c.to.ctr.Weight.CarryState(row[c.to.WeightState:c.to.EmbeddingState], &c.from.ctr.Weight, old[c.from.WeightState:c.from.EmbeddingState])
	}
	if len(embedding) == 0 {
		return
	}
	dim := c.to.Dim
	if len(embedding) < c.from.Dim { // it was narrow on purpose
		dim = min(dim, len(embedding))
	}
	c.to.ctr.CreateEmbedding(key, row, dim)
	copy(row[RowEmbedding:][:dim], embedding)
	if !c.from.geo {
		c.to.ctr.Embedding.CarryState(row[c.to.EmbeddingState:], &c.from.ctr.Embedding, old[c.from.EmbeddingState:])
	}
}

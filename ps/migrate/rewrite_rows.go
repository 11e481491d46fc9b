package migrate

import (
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps"
)

// A rowConverter rewrites rows for other settings.
type rowConverter struct {
	from, to *rowrule.Format
	// keepsAll means that rows stay as they are.
	keepsAll bool
	trainers int
	buffer   []float32
}

func newRowConverter(from, to ps.SparseConfig) *rowConverter {
	from, to = from.WithDefaults(), to.WithDefaults()
	keepsAll := from.Dim == to.Dim && (from.Mode == ps.Geo) == (to.Mode == ps.Geo)
	if to.Mode == ps.Geo {
		keepsAll = keepsAll && from.Trainers == to.Trainers
	} else {
		keepsAll = keepsAll && from.Weight.Kind == to.Weight.Kind && from.Embedding.Kind == to.Embedding.Kind
	}
	return &rowConverter{from: from.RowFormat(), to: to.RowFormat(), keepsAll: keepsAll, trainers: to.Trainers}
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
		old, record := rowstore.Record(records[i*from:][:from]), rowstore.Record(c.buffer[i*to:][:to])
		copy(record, old[:rowstore.KeyWidth])
		c.convert(old.Key(), record.Row(), old.Row())
	}
	return c.buffer
}

// convert fills a row of zeros.
func (c *rowConverter) convert(key uint64, row, old []float32) {
	embedding := old[:c.from.Dim]
	if !c.from.Geo {
		embedding = old[rowrule.Embedding:][:max(0, min(int(old[rowrule.Dim]), c.from.Dim))]
	}
	if c.to.Geo {
		copy(row[:c.to.Dim], embedding)
		for trainer := range c.trainers {
			rowrule.SetMark(row[c.to.Dim:], trainer, true)
		}
		return
	}

	c.to.Init(key, row)
	if !c.from.Geo {
		copy(row[:rowrule.Embedding], old)
		c.to.CTR.Weight.CarryState(row[c.to.WeightState:c.to.EmbeddingState], &c.from.CTR.Weight, old[c.from.WeightState:c.from.EmbeddingState])
	}
	if len(embedding) == 0 {
		return
	}
	dim := c.to.Dim
	if len(embedding) < c.from.Dim { // it was narrow on purpose
		dim = min(dim, len(embedding))
	}
	c.to.CTR.CreateEmbedding(key, row, dim)
	copy(row[rowrule.Embedding:][:dim], embedding)
	if !c.from.Geo {
		c.to.CTR.Embedding.CarryState(row[c.to.EmbeddingState:], &c.from.CTR.Embedding, old[c.from.EmbeddingState:])
	}
}

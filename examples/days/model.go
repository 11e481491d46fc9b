package main

import (
	"context"
	"math"

	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
)

// The model is a logistic regression on the scalar weights of its tables' rows.

// A pull gives show, click, weight and an embedding of one value.
const pullWidth, pulledWeight = 4, 2

var tableNames = []string{"categories", "pairs"}

// keysOf gives each example one key for each slot: its category, or that paired with the next slot's.
func keysOf(table string, examples []criteo.Example) (keys []uint64) {
	for _, e := range examples {
		for slot, key := range e.Keys {
			if table == "pairs" {
				key = 31*key + e.Keys[(slot+1)%criteo.Slots]
			}
			keys = append(keys, key)
		}
	}
	return keys
}

// rows holds what was pulled for some examples, from each table in turn.
type rows []float32

// pullRows gives zeros for a table that the model does not have yet.
func pullRows(ctx context.Context, c *client.Client, examples []criteo.Example) (rows, error) {
	each := len(examples) * criteo.Slots * pullWidth
	pulled := make(rows, len(tableNames)*each)
	for i, name := range tableNames {
		table, notThere := c.Sparse(name)
		if notThere != nil {
			continue
		}
		if err := table.Pull(ctx, keysOf(name, examples), pulled[i*each:][:each]); err != nil {
			return nil, err
		}
	}
	return pulled, nil
}

func (r rows) logits() []float32 {
	logits := make([]float32, len(r)/len(tableNames)/criteo.Slots/pullWidth)
	for i := range len(r) / pullWidth {
		logits[i/criteo.Slots%len(logits)] += r[i*pullWidth+pulledWeight]
	}
	return logits
}

func trainBatch(ctx context.Context, c *client.Client, batch []criteo.Example) error {
	pulled, err := pullRows(ctx, c, batch)
	if err != nil {
		return err
	}
	var gradients []float32
	for i, logit := range pulled.logits() {
		push := make([]float32, ps.PushEmbedding+1)
		push[ps.PushShow], push[ps.PushClick] = 1, batch[i].Click
		push[ps.PushWeight] = float32(1/(1+math.Exp(-float64(logit)))) - batch[i].Click
		for range criteo.Slots {
			gradients = append(gradients, push...)
		}
	}
	for _, name := range tableNames {
		table, notThere := c.Sparse(name)
		if notThere != nil {
			continue
		}
		if err := table.Push(ctx, keysOf(name, batch), gradients); err != nil {
			return err
		}
	}
	return nil
}

package lockstep

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// askedKeys are this worker's keys of each worker's latest batch.
type askedKeys [][]uint64

func (a *askedKeys) set(worker int, keys []uint64) {
	if worker == len(*a) {
		*a = append(*a, nil)
	}
	(*a)[worker] = append((*a)[worker][:0], keys...)
}

// Pull is engine.Pass.Pull on the rows of all workers. One round asks, and one answers. own, if
// not nil, is what is wrong with this worker's batch.
func (g *Group) Pull(rows engine.Pass, keys [][]uint64, values [][]float32, own error) error {
	if own == nil {
		g.plan.make(keys, g.slots, g.Workers)
		for owner, o := range g.plan.owners {
			copy(g.body(owner, 8*len(o.keys)), mem.Bytes(o.keys))
		}
	}
	requests, err := g.round(context.Background(), Pull, own)
	if err != nil {
		return err
	}
	for worker, request := range requests {
		g.asked.set(worker, mem.Values[uint64](request))
	}
	replies, err := g.round(context.Background(), Pull, g.answer(rows))
	if err != nil {
		return err
	}
	pulled := make([][]float32, g.Workers)
	for owner, reply := range replies {
		pulled[owner] = mem.Values[float32](reply)
		if len(pulled[owner]) != len(g.plan.owners[owner].keys)*g.stride {
			return g.malformed(owner)
		}
	}
	g.scatter(pulled, values)
	g.plan.isKnown = true
	return nil
}

// answer makes the rows that each worker has asked for the next round's bodies.
func (g *Group) answer(rows engine.Pass) error {
	keys, values := make([][]uint64, len(g.slots)), make([][]float32, len(g.slots))
	for worker, asked := range g.asked {
		if len(asked) > engine.MaxBatchValues/g.stride {
			return fmt.Errorf("%w: the batch of worker %d has over %d floats for one owner", engine.ErrBadBatch, worker, engine.MaxBatchValues)
		}
		keys[g.widest], values[g.widest] = asked, mem.Values[float32](g.body(worker, 4*len(asked)*g.stride))
		err := rows.Pull(keys, values)
		if unknown, isUnknown := errors.AsType[engine.KeyError](err); isUnknown {
			return fmt.Errorf("%w: key %d, in the batch of worker %d, is not in this pass", engine.ErrBadBatch, unknown.Key, worker)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (g *Group) scatter(pulled, values [][]float32) {
	places := g.plan.places
	for slot, count := range g.plan.counts {
		width := g.slots[slot].Width()
		for i, at := range places[:count] {
			if value := values[slot][i*width:][:width]; at.owner == padding {
				clear(value)
			} else {
				copy(value, pulled[at.owner][int(at.index)*g.stride:])
			}
		}
		places = places[count:]
	}
}

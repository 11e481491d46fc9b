package lockstep

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// A summary is what all workers need to know of one worker's push.
type summary struct {
	batchKeys  int64  // with repeats and padding
	rows       int64  // in this message
	largestKey uint64 // has the value of the greatest magnitude
	largest    uint32 // the bits of that, in fixed point
	newKeys    uint32 // 1 if the keys are not those of its last batch, and so are in the message
}

// A push is a view of one message: a worker's merged gradients for one owner.
type push struct {
	*summary
	counts []int64 // of the rows whose keys first occur in each slot
	keys   []uint64
	sums   []int64
	widths []uint32
}

func (g *Group) pushBytes(s summary) int {
	return mem.SizeOf[summary]() + 8*len(g.slots) + int(s.rows)*(8*int(s.newKeys)+8*g.stride+4)
}

// viewPush takes a body that starts with its summary.
func (g *Group) viewPush(body []byte) (p push) {
	summaries, body := engine.Carve[summary](body, 1)
	p.summary = &summaries[0]
	p.counts, body = engine.Carve[int64](body, len(g.slots))
	p.keys, body = engine.Carve[uint64](body, int(p.rows)*int(p.newKeys))
	p.sums, body = engine.Carve[int64](body, int(p.rows)*g.stride)
	p.widths = mem.Values[uint32](body)
	return p
}

// Push is engine.Pass.Push of all workers' batches, joined slot by slot. It takes one round, and
// a second if any keys have yet to be looked up. own is as for Pull.
func (g *Group) Push(rows engine.Pass, keys [][]uint64, gradients [][]float32, batchSize int, own error) error {
	if own == nil {
		own = g.merge(keys, gradients, batchSize)
	}
	bodies, err := g.round(context.Background(), Push, own)
	if err != nil {
		return err
	}
	g.plan.isKnown = false
	pushes, err := g.readPushes(bodies)
	if err != nil {
		return err
	}
	if err := g.checkJoined(pushes); err != nil {
		return err
	}
	g.join(pushes)
	if slices.ContainsFunc(pushes, func(p push) bool { return p.newKeys != 0 }) {
		if err := g.Agree(context.Background(), Push, g.answer(rows)); err != nil {
			return err
		}
	}
	if err := rows.PushSums(g.sums); err != nil {
		// The others have trained their rows, so this must not pass for a batch that changed none.
		g.broken = fmt.Errorf("worker %d could not apply a push that the others have: %s", g.Worker, err.Error())
		return g.broken
	}
	g.plan.isKnown = true
	g.Pushes++
	return nil
}

// merge sums this worker's gradients straight into the bodies for their owners.
func (g *Group) merge(keys [][]uint64, gradients [][]float32, batchSize int) error {
	var all summary
	if !g.plan.holds(keys) {
		g.plan.make(keys, g.slots, g.Workers)
		all.newKeys = 1
	}
	all.batchKeys = int64(len(g.plan.batch))
	pushes := make([]push, g.Workers)
	for owner, o := range g.plan.owners {
		all.rows = int64(len(o.keys))
		body := g.body(owner, g.pushBytes(all))
		mem.Values[summary](body)[0] = all
		p := g.viewPush(body)
		copy(p.counts, o.counts)
		copy(p.keys, o.keys)
		copy(p.widths, o.widths)
		clear(p.sums)
		pushes[owner] = p
	}
	if fault := g.accumulate(pushes, &all, gradients, engine.GradientScale(batchSize)); fault != engine.NoFault {
		slot, index := fault.Locate(g.plan.counts)
		return fault.Err(g.plan.counts, keys[slot][index])
	}
	for _, p := range pushes {
		p.largest, p.largestKey = all.largest, all.largestKey
	}
	return nil
}

func (g *Group) accumulate(pushes []push, all *summary, gradients [][]float32, scale float32) engine.Fault {
	limit, first := math.Float32bits(engine.Limit(len(g.plan.batch))), 0
	for slot, count := range g.plan.counts {
		width := g.slots[slot].Width()
		for i, at := range g.plan.places[first:][:count] {
			if at.owner == padding {
				continue
			}
			gradient := gradients[slot][i*width:][:width]
			largest := engine.Accumulate(pushes[at.owner].sums[int(at.index)*g.stride:], gradient, scale)
			if largest >= limit {
				return engine.BadValue + engine.Fault(first+i)
			}
			if gradient[engine.Show]*engine.Unit < engine.MinShow {
				return engine.BadShow + engine.Fault(first+i)
			}
			if largest > all.largest {
				all.largest, all.largestKey = largest, g.plan.batch[first+i]
			}
		}
		first += count
	}
	return engine.NoFault
}

func (g *Group) readPushes(bodies [][]byte) ([]push, error) {
	pushes := make([]push, len(bodies))
	for worker, body := range bodies {
		if len(body) < mem.SizeOf[summary]() || len(body) != g.pushBytes(mem.Values[summary](body)[0]) {
			return nil, g.malformed(worker)
		}
		p := g.viewPush(body)
		if p.newKeys != 0 {
			g.asked.set(worker, p.keys)
		}
		if worker >= len(g.asked) || len(g.asked[worker]) != int(p.rows) {
			return nil, g.malformed(worker)
		}
		pushes[worker] = p
	}
	return pushes, nil
}

// checkJoined applies the limits that one cache would apply to the joined batch.
func (g *Group) checkJoined(pushes []push) error {
	keys := 0
	for _, p := range pushes {
		keys += int(p.batchKeys)
	}
	if keys > engine.MaxBatchValues/g.stride {
		return fmt.Errorf("%w: the workers' batches together pass %d floats", engine.ErrBadBatch, engine.MaxBatchValues)
	}
	for worker, p := range pushes {
		if limit := engine.Limit(keys); p.largest >= math.Float32bits(limit) {
			return fmt.Errorf("%w: key %d, in the batch of worker %d, has a value that, with gradients multiplied by the batch size, is not within ±%.0f",
				engine.ErrBadBatch, p.largestKey, worker, limit/engine.Unit)
		}
	}
	return nil
}

// join lays the pushes out in g.sums, slot by slot.
func (g *Group) join(pushes []push) {
	joined := &g.sums
	joined.Keys, joined.Stride = resize(joined.Keys, len(g.slots)), g.stride
	joined.Widths, joined.Values = joined.Widths[:0], joined.Values[:0]
	taken := make([]int, len(pushes))
	for slot := range g.slots {
		joined.Keys[slot] = joined.Keys[slot][:0]
		for worker, p := range pushes {
			from, to := taken[worker], taken[worker]+int(p.counts[slot])
			joined.Keys[slot] = append(joined.Keys[slot], g.asked[worker][from:to]...)
			joined.Widths = append(joined.Widths, p.widths[from:to]...)
			joined.Values = append(joined.Values, p.sums[from*g.stride:to*g.stride]...)
			taken[worker] = to
		}
	}
}

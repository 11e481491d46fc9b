package host

import (
	"math"
	"slices"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/rowrule"
)

// A merger is one thread's working space for a push. Each row belongs to one
// thread, so threads need no locks.
type merger struct {
	*pass
	thread, threads int
	stride          int // the widest that a slot can be
	fault           engine.Fault

	// For each distinct row of the batch:
	rows    []uint32
	updates []update
	sums    []int64 // stride values in fixed point; zero beyond the length

	// The rows that this thread owns in one block, and where in it they occur.
	owned, ownedAt [blockKeys]uint32
}

type update struct {
	slot  int32 // the ID of the first slot that the key occurs in
	width int32 // of the widest slot it occurs in
}

func (p *pass) Push(keys [][]uint64, gradients [][]float32, batchSize int) error {
	return p.train(keys, func(m *merger) engine.Fault { return m.merge(gradients, engine.GradientScale(batchSize)) })
}

func (p *pass) PushSums(sums engine.Sums) error {
	return p.train(sums.Keys, func(m *merger) engine.Fault {
		m.mergeSums(sums)
		return engine.NoFault
	})
}

// train merges the whole batch before it changes a row, so a fault changes none.
func (p *pass) train(keys [][]uint64, merge func(*merger) engine.Fault) error {
	if !p.batch.holds(keys) {
		if err := p.lookUp(keys, func(int, int, []uint32) {}); err != nil {
			return err
		}
	}
	threads := p.threadsFor(len(p.batch.rows))
	fault := parallel(threads, func(thread int) engine.Fault {
		m := &p.mergers[thread]
		m.pass, m.thread, m.threads, m.stride = p, thread, threads, engine.Embedding+p.config.Rule.Dim
		return merge(m)
	})
	parallel(threads, func(thread int) engine.Fault {
		p.mergers[thread].apply(fault == engine.NoFault)
		return engine.NoFault
	})
	return describe(fault, keys)
}

// merge sums the gradients of the rows that this thread owns.
func (m *merger) merge(gradients [][]float32, scale float32) engine.Fault {
	m.fault = engine.NoFault
	position := 0
	for s, slot := range m.config.Slots {
		for block := range slices.Chunk(gradients[s], blockKeys*slot.Width()) {
			m.mergeBlock(slot, position, block, scale)
			position += len(block) / slot.Width()
		}
	}
	return m.fault
}

func (m *merger) mergeBlock(slot engine.Slot, position int, gradients []float32, scale float32) {
	width, limit := slot.Width(), math.Float32bits(engine.Limit(len(m.batch.rows)))
	owned := m.claim(m.batch.rows[position:][:len(gradients)/width])
	m.prefetch(owned)
	for k, row := range owned {
		i := int(m.ownedAt[k])
		gradient := gradients[i*width:][:width]
		largest := engine.Accumulate(m.sumsOf(row, slot, width), gradient, scale)
		if largest >= limit {
			m.fault = min(m.fault, engine.BadValue+engine.Fault(position+i))
		} else if gradient[engine.Show]*engine.Unit < engine.MinShow {
			m.fault = min(m.fault, engine.BadShow+engine.Fault(position+i))
		}
	}
}

// mergeSums is merge for gradients in fixed point.
func (m *merger) mergeSums(pushed engine.Sums) {
	position := 0
	for s, slot := range m.config.Slots {
		for block := range slices.Chunk(m.batch.rows[position:][:len(pushed.Keys[s])], blockKeys) {
			owned := m.claim(block)
			m.prefetch(owned)
			for k, row := range owned {
				i := position + int(m.ownedAt[k])
				sums := m.sumsOf(row, slot, int(pushed.Widths[i]))
				for column, value := range pushed.Values[i*pushed.Stride:][:len(sums)] {
					sums[column] += value
				}
			}
			position += len(block)
		}
	}
}

// sumsOf notes that a row occurs in a slot, and returns its first width sums.
func (m *merger) sumsOf(row uint32, slot engine.Slot, width int) []int64 {
	place := m.place(row)
	if *place == 0 {
		m.rows = append(m.rows, row)
		m.updates = append(m.updates, update{slot: int32(slot.ID)})
		m.sums = slices.Grow(m.sums, m.stride)[:len(m.sums)+m.stride]
		*place = uint32(len(m.rows))
	}
	u := int(*place - 1)
	m.updates[u].width = max(m.updates[u].width, int32(width))
	return m.sums[u*m.stride:][:width]
}

// claim picks the rows that this thread owns. Ownership is a coin toss to the
// branch predictor, so every row is written and only some are counted.
func (m *merger) claim(rows []uint32) []uint32 {
	count, thread, threads := 0, uint64(m.thread), uint64(m.threads)
	for i, row := range rows {
		m.owned[count], m.ownedAt[count] = row, uint32(i)
		if row == noRow {
			continue
		}
		mine := 0
		if uint64(row*0x9e3779b1)*threads>>32 == thread {
			mine = 1
		}
		count += mine
	}
	return m.owned[:count]
}

// apply empties the merger, and if commit is set it trains the rows.
func (m *merger) apply(commit bool) {
	push := make([]float32, rowrule.PushShow+m.stride)
	for i, row := range m.rows {
		if i%blockKeys == 0 {
			m.prefetch(m.rows[i:min(i+blockKeys, len(m.rows))])
		}
		*m.place(row) = 0
		if !commit {
			continue
		}
		u := m.updates[i]
		push[rowrule.PushSlot] = float32(u.slot)
		for column, sum := range m.sums[i*m.stride:][:u.width] {
			push[rowrule.PushShow+column] = float32(sum) / engine.Unit
		}
		m.config.Rule.Update(m.key(row), m.row(row), push[:rowrule.PushShow+u.width])
	}
	clear(m.sums)
	m.rows, m.updates, m.sums = m.rows[:0], m.updates[:0], m.sums[:0]
}

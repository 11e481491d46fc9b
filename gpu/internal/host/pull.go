package host

import (
	"bytes"
	"slices"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
)

// A batch remembers the keys last looked up, slot after slot, and their rows.
// A push nearly always repeats the keys of the pull before it.
type batch struct {
	keys []uint64
	rows []uint32
}

func (b *batch) resize(keys int) {
	b.keys = slices.Grow(b.keys[:0], keys)[:keys]
	b.rows = slices.Grow(b.rows[:0], keys)[:keys]
}

func (b *batch) holds(keys [][]uint64) bool {
	rest := b.keys
	for _, slot := range keys {
		if len(slot) > len(rest) || !bytes.Equal(mem.Bytes(slot), mem.Bytes(rest[:len(slot)])) {
			return false
		}
		rest = rest[len(slot):]
	}
	return len(rest) == 0
}

func (p *pass) Pull(keys [][]uint64, values [][]float32) error {
	return p.lookUp(keys, func(slot, first int, rows []uint32) {
		width := p.config.Slots[slot].Width()
		p.gather(values[slot][first*width:], width, rows)
	})
}

// lookUp fills p.batch. Each thread takes an equal share of every slot, and
// calls found with the rows of keys[slot][first:].
func (p *pass) lookUp(keys [][]uint64, found func(slot, first int, rows []uint32)) error {
	counts := engine.Counts(keys)
	total := engine.Total(counts)
	p.batch.resize(total)
	threads := p.threadsFor(total)
	fault := parallel(threads, func(thread int) engine.Fault {
		position := 0
		for slot, count := range counts {
			first, end := count*thread/threads, count*(thread+1)/threads
			for block := range slices.Chunk(keys[slot][first:end], blockKeys) {
				rows := p.batch.rows[position+first:][:len(block)]
				known := p.translate(rows, block)
				if known < len(block) {
					return engine.UnknownKey + engine.Fault(position+first+known)
				}
				copy(p.batch.keys[position+first:], block)
				found(slot, first, rows)
				first += len(block)
			}
			position += count
		}
		return engine.NoFault
	})
	if fault != engine.NoFault {
		p.batch.resize(0)
	}
	return describe(fault, keys)
}

func (p *pass) gather(values []float32, width int, rows []uint32) {
	for i, row := range rows {
		if value := values[i*width:][:width]; row == noRow {
			clear(value)
		} else {
			copy(value, p.row(row)[rowrule.Show:])
		}
	}
}

func describe(fault engine.Fault, keys [][]uint64) error {
	if fault == engine.NoFault {
		return nil
	}
	counts := engine.Counts(keys)
	slot, index := fault.Locate(counts)
	return fault.Err(counts, keys[slot][index])
}

package agent

import (
	"time"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
)

// A tableShape gives the floats of a dense table, or those for each key of a sparse one.
type tableShape struct {
	Dim       int  `json:"dim"`
	PullWidth int  `json:"pull_width"`
	PushWidth int  `json:"push_width"`
	Geo       bool `json:"geo"`
}

func (p *psTrainer) callSparse(r *request) (result reply, err error) {
	table, err := p.client.Sparse(r.PS.Table)
	if err != nil {
		return reply{}, err
	}
	layout := table.Config().Layout()
	switch r.Op {
	case opPSTable:
		result.Table = &tableShape{layout.Dim, layout.PullWidth, layout.PushWidth, table.Config().Mode == ps.Geo}
	case opPSEndDay:
		date, notDate := time.Parse(time.DateOnly, r.PS.Date)
		if notDate != nil {
			return reply{}, usageError{notDate}
		}
		result.Number, result.Ended, err = table.EndDay(p.life, date)
	default:
		call, width := table.Pull, layout.PullWidth
		if r.Op == opPSPush {
			call, width = table.Push, layout.PushWidth
		}
		keys, values, err := p.batch(r.PS.Keys, r.PS.Keys*width)
		if err != nil {
			return reply{}, err
		}
		return reply{}, call(p.life, keys, values)
	}
	return result, err
}

func (p *psTrainer) callDense(r *request) (reply, error) {
	table, err := p.client.Dense(r.PS.Table)
	if err != nil {
		return reply{}, err
	}
	size := table.Config().Size
	if r.Op == opPSTable {
		return reply{Table: &tableShape{Dim: size, PullWidth: size, PushWidth: size}}, nil
	}
	_, values, err := p.batch(0, size)
	if err != nil {
		return reply{}, err
	}
	if r.Op == opPSPush {
		return reply{}, table.Push(p.life, values)
	}
	return reply{}, table.Pull(p.life, values)
}

func (p *psTrainer) export(r *request) (result reply, err error) {
	kind := ps.BaseExport
	if r.PS.Delta {
		kind = ps.DeltaExport
	}
	result.Number, err = p.client.Export(p.life, kind, r.PS.Tables...)
	return result, err
}

// batch views the start of the memory as so many keys, and then so many values.
func (p *psTrainer) batch(keys, values int) ([]uint64, []float32, error) {
	data := p.memory.data
	if keys < 0 || keys > len(data)/8 || values > (len(data)-8*keys)/4 {
		return nil, nil, usagef("%d keys and their values lie outside the shared memory", keys)
	}
	return mem.Values[uint64](data[:8*keys]), mem.Values[float32](data[8*keys:][:4*values]), nil
}

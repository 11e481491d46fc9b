package psclient

import (
	"time"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
)

func (j *Job) describe(args *wire.DescribeTable) (wire.TableShape, error) {
	if args.Dense {
		table, err := j.client.Dense(args.Table)
		if err != nil {
			return wire.TableShape{}, err
		}
		return wire.TableShape{Dim: table.Config().Size}, nil
	}
	table, err := j.client.Sparse(args.Table)
	if err != nil {
		return wire.TableShape{}, err
	}
	layout := table.Config().Layout()
	return wire.TableShape{Dim: layout.Dim, PullWidth: layout.PullWidth, PushWidth: layout.PushWidth, Geo: table.Config().Mode == ps.Geo}, nil
}

func (j *Job) transfer(args *wire.Pull, isPush bool) error {
	if args.Dense {
		return j.transferDense(args.Table, isPush)
	}
	table, err := j.client.Sparse(args.Table)
	if err != nil {
		return err
	}
	layout := table.Config().Layout()
	call, width := table.Pull, layout.PullWidth
	if isPush {
		call, width = table.Push, layout.PushWidth
	}
	keys, values, err := j.batch(args.Keys, args.Keys*width)
	if err != nil {
		return err
	}
	return call(j.life, keys, values)
}

func (j *Job) transferDense(name string, isPush bool) error {
	table, err := j.client.Dense(name)
	if err != nil {
		return err
	}
	_, values, err := j.batch(0, table.Config().Size)
	if err != nil {
		return err
	}
	if isPush {
		return table.Push(j.life, values)
	}
	return table.Pull(j.life, values)
}

// batch views the start of the buffer as so many keys, and then so many values.
func (j *Job) batch(keys, values int) ([]uint64, []float32, error) {
	data := j.trainer.Buffer.Bytes()
	if keys < 0 || keys > len(data)/8 || values > (len(data)-8*keys)/4 {
		return nil, nil, wire.Usagef("%d keys and their values lie outside the shared memory", keys)
	}
	return mem.Values[uint64](data[:8*keys]), mem.Values[float32](data[8*keys:][:4*values]), nil
}

func (j *Job) endDay(args *wire.EndDay) (deleted any, err error) {
	table, err := j.client.Sparse(args.Table)
	if err != nil {
		return nil, err
	}
	date, err := time.Parse(time.DateOnly, args.Date)
	if err != nil {
		return nil, wire.AsUsage(err)
	}
	rows, ended, err := table.EndDay(j.life, date)
	if !ended {
		return nil, err
	}
	return rows, err
}

func (j *Job) export(args *wire.Export) (number int64, err error) {
	kind := ps.BaseExport
	if args.Delta {
		kind = ps.DeltaExport
	}
	return j.client.Export(j.life, kind, args.Tables...)
}

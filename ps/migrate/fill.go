package migrate

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
)

// planFilled starts a dense table from tensors, as Paddle's per-variable files import.
func (p *planner) planFilled(ctx context.Context, name string) error {
	tensors, err := p.findTensors(ctx, p.options.Fill[name])
	if err != nil {
		return err
	}
	config := p.options.Dense[name]
	var size int64
	for _, t := range tensors {
		size += t.Size() / 4
	}
	if size != int64(config.Size) {
		return incompatible.Errorf("the tensors have %d values, and the table's size is %d", size, config.Size)
	}
	p.addStep(name, Change, "filled from "+strings.Join(p.options.Fill[name], ", "), filledTable{config, tensors})
	return nil
}

func (p *planner) findTensors(ctx context.Context, names []string) (found []*tensor.Stored, _ error) {
	byName := map[string][]*tensor.Stored{}
	for _, part := range p.source.Parts() {
		tensors, err := catalogOf(ctx, p.source.Source(part))
		if err != nil {
			return nil, err
		}
		for _, t := range tensors {
			byName[t.Name], byName[part+"/"+t.Name] = append(byName[t.Name], t), append(byName[part+"/"+t.Name], t)
		}
	}
	for _, name := range names {
		switch matches := byName[name]; {
		case len(matches) == 0:
			return nil, incompatible.Errorf("checkpoint %d has no tensor %q", p.Source.Number, name)
		case len(matches) > 1:
			return nil, fmt.Errorf("several parts have a tensor %q; name it as PART/NAME", name)
		case matches[0].DType != tensor.F32:
			return nil, incompatible.Errorf("tensor %q is %s, and a dense table holds F32", name, matches[0].DType)
		}
		found = append(found, byName[name][0])
	}
	return found, nil
}

func catalogOf(ctx context.Context, src *checkpoint.Source) ([]*tensor.Stored, error) {
	if src.Shares[0].Kind != tensor.Kind {
		return nil, nil
	}
	return tensor.Catalog(ctx, src)
}

func explainNotATable(ctx context.Context, name string, src *checkpoint.Source) error {
	tensors, err := catalogOf(ctx, src)
	if err != nil {
		return err
	}
	if len(tensors) == 0 {
		return incompatible.Errorf("it is stored as %q, not as a table; reset it, or give the table another name", src.Shares[0].Kind)
	}
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return incompatible.Errorf("it is stored as tensors, whose order in the table only you know; fill it, as in %s=%s", name, strings.Join(names, ","))
}

// A filledTable reads its tensors only when it is saved.
type filledTable struct {
	config  ps.DenseConfig
	tensors []*tensor.Stored
}

func (f filledTable) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	weights := make([]float32, f.config.Size)
	blocks, rest := make([]tensor.Block, len(f.tensors)), mem.Bytes(weights)
	for i, t := range f.tensors {
		blocks[i], rest = tensor.Block{From: t, Data: rest[:t.Size()]}, rest[t.Size():]
	}
	if err := tensor.Read(ctx, blocks...); err != nil {
		return nil, err
	}
	table, err := ps.NewDenseTable(f.config, ps.Place{})
	if err != nil {
		return nil, err
	}
	if err := table.Set(weights); err != nil {
		return nil, err
	}
	return table.Capture(ctx, req)
}

func (filledTable) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.ErrUnsupported
}

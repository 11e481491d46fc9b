package tensor

import (
	"context"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
)

// Restore implements [checkpoint.Snapshotter]. It loads every persistable variable
// from whatever [Catalog] finds, reading only the ranges that this rank holds.
func (s *Scope) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	expected, err := s.planFiles(0, 1)
	if err != nil {
		return nil, err
	}
	stored, err := catalog(ctx, src, expected)
	if err != nil {
		return nil, err
	}
	if err := s.checkFit(stored); err != nil {
		return nil, err
	}
	live := make([][]byte, len(s.persistables))
	for i, v := range s.persistables {
		live[i] = v.value.data
	}
	if s.InPlace {
		reads, err := s.planReads(ctx, stored, live)
		return &checkpoint.Staged{Overwrite: reads.run}, err
	}

	b, copies, err := s.borrow(live)
	if err != nil {
		return nil, err
	}
	reads, err := s.planReads(ctx, stored, copies)
	if err == nil {
		err = reads.run(ctx)
	}
	if err != nil {
		s.giveBack(b)
		return nil, err
	}
	apply := func() {
		moves := make([]mem.Move, len(live))
		for i := range moves {
			moves[i] = mem.Move{To: live[i], From: copies[i]}
		}
		mem.Copy(moves)
		s.giveBack(b)
	}
	return &checkpoint.Staged{Apply: apply, Discard: func() { s.giveBack(b) }}, nil
}

func (s *Scope) checkFit(stored map[string]*Stored) error {
	names := len(s.persistables)
	for _, v := range s.persistables {
		names -= len(v.siblings)
		whole := v.shape
		if v.shard != nil {
			whole = v.shard.Whole
		}
		switch t := stored[v.name]; {
		case t == nil:
			return incompatible.Errorf("it has no tensor %q", v.name)
		case t.DType != v.dtype || !slices.Equal(t.Shape, whole):
			return incompatible.Errorf("tensor %q is stored as %s %v, and wanted as %s %v", v.name, t.DType, t.Shape, v.dtype, whole)
		}
	}
	if len(stored) > names && !s.AllowExtra {
		for _, name := range slices.Sorted(maps.Keys(stored)) {
			if v := s.variables[name]; v == nil || v.temporary {
				return incompatible.Errorf("tensor %q is not a persistable variable; set AllowExtra to pass over it", name)
			}
		}
	}
	return nil
}

func (s *Scope) planReads(ctx context.Context, stored map[string]*Stored, into [][]byte) (*plan, error) {
	plan := newPlan()
	for i, v := range s.persistables {
		block := Block{From: stored[v.name], Data: into[i]}
		if v.shard != nil {
			block.Offset, block.Shape = v.shard.Offset, v.shape
		}
		if err := plan.addBlock(block); err != nil {
			return nil, err
		}
	}
	return plan, plan.locate(ctx)
}

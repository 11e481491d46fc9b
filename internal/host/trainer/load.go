package trainer

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/tensor"
)

// A load is a conversation, which starts only once no save reads the buffer. For each
// candidate the trainer stages what it needs in the buffer, and says whether that fits. Once
// all ranks have, it overwrites, and says how that went. The last reply tells it to apply the
// load, or to undo it.

// A LoadFunc is a method that loads a checkpoint by its number, such as Saver.Rollback.
type LoadFunc func(context.Context, int64, ...checkpoint.Part) (checkpoint.Info, error)

// Load calls load whatever is wrong with the request, so that the ranks stay in step. Every
// rank looks up the selector in store, and a Saver goes by rank 0's answer.
func (t *Trainer) Load(ctx context.Context, args *wire.Load, store checkpoint.Store, load LoadFunc) (wire.Found, error) {
	c := &conversation{trainer: t}
	parts := []checkpoint.Part{wholePart(c.stageWhole)}
	number, notSelected := selectNumber(ctx, store, args.Selector)
	switch {
	case notSelected != nil:
		parts = []checkpoint.Part{FailingPart(notSelected)}
	case len(args.Folder) > 0:
		parts = []checkpoint.Part{FolderPart(string(args.Folder), args.Merge)}
	}
	info, err := load(ctx, number, parts...)
	if err != nil {
		return wire.Found{}, cmp.Or(notSelected, err)
	}
	return wire.Found{Checkpoint: wire.NewRecord(info)}, nil
}

func selectNumber(ctx context.Context, store checkpoint.Store, text string) (int64, error) {
	selector, err := checkpoint.ParseSelector(cmp.Or(text, "latest"))
	if err != nil {
		return 0, wire.AsUsage(err)
	}
	return store.Select(ctx, selector)
}

// ProbePart loads nothing, and fits only a checkpoint with tensors for a Python Saver, and no folder.
func ProbePart() checkpoint.Part {
	return wholePart(func(_ context.Context, c *checkpoint.Checkpoint) (*checkpoint.Staged, error) {
		hasTensors := slices.ContainsFunc(c.Parts(), func(name string) bool { return c.Source(name).Shares[0].Kind == tensor.Kind })
		if !hasTensors || c.Source(checkpoint.DirPart) != nil {
			return nil, incompatible.Errorf("it holds no tensors")
		}
		return nil, nil
	})
}

// A wholeFunc loads from whatever parts a checkpoint has.
type wholeFunc func(context.Context, *checkpoint.Checkpoint) (*checkpoint.Staged, error)

// A whole is a part that can only be loaded, and needs no stored part of its name.
type whole struct {
	failing
	restore wholeFunc
}

func wholePart(restore wholeFunc) checkpoint.Part {
	return checkpoint.Part{Name: valuesPart, State: whole{failing{errors.ErrUnsupported}, restore}}
}

func (w whole) RestoreWhole(ctx context.Context, c *checkpoint.Checkpoint) (*checkpoint.Staged, error) {
	return w.restore(ctx, c)
}

type conversation struct {
	trainer   *Trainer
	candidate *candidate
}

func (c *conversation) stageWhole(ctx context.Context, stored *checkpoint.Checkpoint) (*checkpoint.Staged, error) {
	c.candidate = newCandidate(stored)
	return c.stage(ctx)
}

func (c *conversation) stage(ctx context.Context) (*checkpoint.Staged, error) {
	c.candidate.startCatalog(ctx)
	defer c.candidate.waitForCatalog() //nolint:errcheck // whoever needed it has seen the error
	if err := c.runPhase(ctx, wire.PhaseStage); err != nil {
		return nil, err
	}
	return &checkpoint.Staged{Overwrite: func(ctx context.Context) error { return c.runPhase(ctx, wire.PhaseOverwrite) }}, nil
}

// runPhase serves the trainer until it ends the phase. Damage is reported as the
// host found it, whatever the trainer says, since it decides on falling back.
func (c *conversation) runPhase(ctx context.Context, name string) error {
	t := c.trainer
	t.Reply(c.candidate.phase(name), nil)
	ctx, cancel := context.WithCancel(ctx)
	defer c.candidate.waitForReads(0) //nolint:errcheck // the trainer has given up those that are left
	defer cancel()
	var damage error
	for r := t.Receive(nil); r != nil; r = t.Receive(nil) {
		if end, isEnd := r.Args.(*wire.EndPhase); isEnd {
			return cmp.Or(damage, end.Failure.Err())
		}
		result, err := c.serve(ctx, r)
		if damage == nil && errors.Is(err, checkpoint.ErrCorrupt) {
			damage = err
		}
		t.Reply(result, err)
	}
	return wire.ErrGone
}

func (c *conversation) serve(ctx context.Context, r *wire.Request) (any, error) {
	switch args := r.Args.(type) {
	case *wire.ReadValues:
		return c.candidate.readValues(ctx, args.Rank)
	case *wire.ReadCatalog:
		err := c.candidate.waitForCatalog()
		return c.candidate.catalog, err
	case *wire.ReadContents:
		err := c.candidate.waitForCatalog()
		return c.candidate.contents, err
	case *wire.ReadFile:
		return c.candidate.readFile(ctx, args.ID)
	case *wire.CheckBlocks:
		return nil, c.candidate.checkBlocks(args.Blocks)
	case *wire.ReadBlocks:
		err := c.candidate.readBlocks(ctx, args, c.trainer.Buffer)
		return wire.Lent{Size: c.trainer.Buffer.Size()}, err
	case *wire.Compare:
		return c.candidate.compare(ctx, args.Pairs)
	}
	return nil, r.Unexpected()
}

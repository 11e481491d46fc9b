package agent

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
)

// A load is a conversation, which starts only once no save reads the memory.
// For each candidate the trainer reads what it needs into
// the shared memory, and says whether that fits. Once all ranks have, it makes the
// changes that can fail, and says how that went. The last reply tells it to make
// the others, or to undo. A rollback is the same conversation.

func (a *agent) load(ctx context.Context, r *request) (reply, error) {
	c := &conversation{agent: a, last: r}
	parts := []checkpoint.Part{{Name: valuesPart, State: restorer(c.noteValues)}, {Name: tensorsPart, State: restorer(c.stage)}}
	number, notSelected := a.selectNumber(ctx, r.Selector)
	failure := cmp.Or(r.failed(), notSelected)
	switch {
	case failure != nil:
		parts = []checkpoint.Part{failingPart(failure)}
	case r.Folder != "":
		parts = []checkpoint.Part{{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: r.Folder, Merge: r.Merge}}}
	}

	load := a.store.Load
	if r.Op == opRollback {
		load = a.saver.Rollback
	} else if a.saver != nil {
		load = a.saver.LoadNumber
	}
	info, err := load(ctx, number, parts...)
	r.ID = c.last.ID // the request that is now waiting for its reply
	if err != nil {
		return reply{}, cmp.Or(notSelected, err)
	}
	if r.Op == opRollback {
		a.pending, a.saved = nil, nil // the last save may be abandoned now
	}
	return reply{Checkpoint: a.Describe(info)}, nil
}

// selectNumber runs on every rank, and the Saver goes by rank 0's answer.
func (a *agent) selectNumber(ctx context.Context, text string) (int64, error) {
	selector, err := checkpoint.ParseSelector(cmp.Or(text, "latest"))
	if err != nil {
		return 0, usageError{err}
	}
	if a.saver != nil && strings.Contains(text, "=") {
		// A step or a score is looked up in the store, which a save may not have reached.
		a.unheard = errors.Join(a.unheard, a.saver.Flush(ctx))
	}
	return a.store.Select(ctx, selector)
}

// A restorer is a part that can only be loaded.
type restorer func(context.Context, *checkpoint.Source) (*checkpoint.Staged, error)

func (restorer) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return nil, errors.ErrUnsupported
}

func (r restorer) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	return r(ctx, src)
}

type conversation struct {
	*agent
	last      *request // not answered yet
	candidate *candidate
}

func (c *conversation) noteValues(_ context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	c.candidate = &candidate{values: src}
	return &checkpoint.Staged{}, nil
}

func (c *conversation) stage(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	c.candidate.tensors = src
	c.candidate.startCatalog(ctx)
	defer c.candidate.waitForCatalog() //nolint:errcheck // whoever needed it has seen the error
	if err := c.runPhase(ctx, phaseStage); err != nil {
		return nil, err
	}
	return &checkpoint.Staged{Overwrite: func(ctx context.Context) error { return c.runPhase(ctx, phaseApply) }}, nil
}

// runPhase serves the trainer until it ends the phase. Damage is reported as the
// agent found it, whatever the trainer says, since it decides on falling back.
func (c *conversation) runPhase(ctx context.Context, phase string) error {
	c.link.reply(c.last, reply{Phase: phase, WorldSize: len(c.candidate.values.Shares)}, nil)
	var damage error
	for r := range c.link.requests {
		c.last = r
		if r.Op == opNext {
			return cmp.Or(damage, r.failed())
		}
		result, err := c.serve(ctx, r)
		if damage == nil && errors.Is(err, checkpoint.ErrCorrupt) {
			damage = err
		}
		c.link.reply(r, result, err)
	}
	return errTrainerGone
}

func (c *conversation) serve(ctx context.Context, r *request) (reply, error) {
	if r.malformed != nil {
		return reply{}, r.malformed
	}
	switch r.Op {
	case opValues:
		return c.candidate.readValues(ctx, r.Rank)
	case opCatalog:
		return c.candidate.listTensors()
	case opRead:
		err := c.candidate.readBlocks(ctx, r.Blocks, c.memory, r.Size)
		return reply{Size: int64(len(c.memory.data))}, err
	case opCompare:
		return c.candidate.compare(ctx, r.Pairs)
	}
	return reply{}, usagef("%q came during a load", r.Op)
}

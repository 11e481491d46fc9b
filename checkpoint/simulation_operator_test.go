package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/stretchr/testify/assert"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
)

// operate may have an operator roll back, undo that, or remove the newest checkpoint,
// between two jobs. The last job may still be running.
func (h *simRun) operate() {
	for h.oneIn(3) {
		listed := h.listSound()
		if len(listed) == 0 {
			return
		}
		// The operator fences the writer, and costs it its cached saves only by a rollback that takes effect.
		h.jobs++
		operator := h.jobs
		h.oracle.beginFence(operator)
		p := h.newProcess(fmt.Sprint("operator", operator))
		store := checkpoint.Store{FS: h.connect(p, h.store)}
		if h.oneIn(4) {
			h.removeNewest(p.ctx, store, listed)
		} else if h.rollBackFromOutside(p.ctx, store, listed[h.script.IntN(len(listed))]) {
			h.oracle.endOpen(operator)
		}
	}
}

func (h *simRun) listSound() []checkpoint.Info {
	infos, _ := checkpoint.Store{FS: h.store}.List(h.t.Context()) // the root may be gone
	return slices.DeleteFunc(infos, func(info checkpoint.Info) bool { return info.Problem != nil })
}

func outcomeOfRollback(err error) outcome {
	switch {
	case err == nil:
		return done
	case errors.Is(err, checkpoint.ErrUnknownOutcome):
		return unknown
	}
	return refused
}

func (h *simRun) rollBackFromOutside(ctx context.Context, store checkpoint.Store, target checkpoint.Info) (succeeded bool) {
	end := h.oracle.beginRollback(target.Status.Step)
	_, err := store.Rollback(ctx, target.Number, checkpoint.RollbackOptions{SkipVerify: h.oneIn(2)})
	h.logf("an operator rolls back to step %d, checkpoint %d: %v", target.Status.Step, target.Number, err)
	end(outcomeOfRollback(err))
	if outcomeOfRollback(err) != refused {
		h.oracle.beginOpen(h.jobs, "")
	}
	if err == nil {
		h.oracle.beginRollback(target.Status.Step)(done) // for saves that a running job began meanwhile
		h.oracle.acknowledgeStored(target.Status.Step)
	} else if outcomeOfRollback(err) == unknown {
		h.oracle.beginRollback(target.Status.Step)(unknown)
	}
	return err == nil
}

func (h *simRun) removeNewest(ctx context.Context, store checkpoint.Store, listed []checkpoint.Info) {
	newest := listed[len(listed)-1]
	if len(listed) > 1 && listed[len(listed)-2].Status.Step == newest.Status.Step {
		return // a Loop has saved one step twice, and the oracle goes by steps
	}
	end := h.oracle.beginRemoval(newest.Status.Step, listed)
	_, err := store.Remove(ctx, []int64{newest.Number}, checkpoint.RemoveOptions{})
	h.logf("an operator removes step %d, checkpoint %d: %v", newest.Status.Step, newest.Number, err)
	if err == nil {
		end(done)
	}
	withDamaged, _ := checkpoint.Store{FS: h.store}.List(h.t.Context())
	if err == nil && !newest.Abandoned && !slices.ContainsFunc(withDamaged, func(info checkpoint.Info) bool { return info.Number > newest.Number }) {
		h.oracle.giveUpMemory(h.jobs)
	}
	left := h.listSound()
	if err == nil && !newest.Abandoned && !slices.ContainsFunc(left, func(info checkpoint.Info) bool { return info.Number > newest.Number }) {
		h.oracle.checkNewestRemoved(newest.Status.Step)
	}
	if !slices.ContainsFunc(left, func(info checkpoint.Info) bool { return info.UUID == newest.UUID }) {
		h.oracle.beginOpen(h.jobs, "")
	}
	h.oracle.beginRemoval(newest.Status.Step, h.listSound()) // a prune may have run meanwhile
}

// copyAnotherRunOver must be refused, and so fence no job and cost no save.
func (h *simRun) copyAnotherRunOver() {
	other := memfs.NewBucket()
	tr := mustOpen(h.t, other, checkpoint.Options{})
	tr.mustSave(h.t, 1)
	assert.NoError(h.t, tr.Close())
	p := h.newProcess(fmt.Sprint("copier", h.script.Int32()))
	_, err := checkpoint.Store{FS: other}.CopyTo(p.ctx, h.connect(p, h.store))
	h.logf("an operator copies another run over this one: %v", err)
	h.oracle.checkCopyRefused(err)
}

// rollBack has all ranks of a running job go back to one of the stored checkpoints.
func (j *simJob) rollBack() {
	listed := j.listSound()
	if len(listed) == 0 {
		return
	}
	target := listed[j.script.IntN(len(listed))]
	end := j.oracle.beginRollback(target.Status.Step)
	errs := eachRank(j.worldSize, func(rank int) error {
		state := j.states[rank]
		state.pause("roll back")
		_, err := j.savers[rank].Rollback(j.processes[rank].ctx, target.Number, state.part())
		if err == nil {
			assert.Equal(j.t, 10*target.Status.Step+int64(rank), state.value, "the state is not that of the rollback")
		}
		return err
	})
	j.logf("job %d rolls back to step %d, checkpoint %d: %v", j.index, target.Status.Step, target.Number, errs)
	end(outcomeOfRollback(errs[0]))
	if errs[0] == nil {
		j.oracle.acknowledgeStored(target.Status.Step)
	}
}

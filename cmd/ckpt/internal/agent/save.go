package agent

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
)

// save makes a call to the Saver whatever is wrong with the request, so that the
// ranks stay in step.
func (a *agent) save(ctx context.Context, r *request) (reply, error) {
	r.began = time.Now().Add(-max(0, r.Elapsed.duration()))
	if a.pending != nil {
		_, err := a.pending.WaitLocal(ctx)
		a.unheard = errors.Join(a.unheard, err)
	}
	a.pending, a.saved = nil, nil
	if err := r.failed(); err != nil {
		return a.saveBlocking(ctx, r, failingPart(err))
	}
	if r.Folder != "" {
		return a.saveParts(ctx, r, checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: r.Folder}})
	}
	scope, err := r.Blocks.scope(a.memory.data)
	if r.Filling && r.Background {
		err = usagef("a save in the background needs the memory filled")
	}
	if err != nil {
		return a.saveBlocking(ctx, r, failingPart(err))
	}

	tensors := sharedTensors{Scope: scope, shared: r.Shared, hold: a.holdMemory}
	if r.Filling {
		tensors.fill = newFill(a.memory)
		defer a.listenToFill(tensors.fill)()
	}
	parts := []checkpoint.Part{{Name: tensorsPart, State: tensors}, {Name: valuesPart, State: values(r.body)}}
	if len(a.pretrained) > 0 {
		parts = append(parts, checkpoint.Part{Name: pretrainedPart, State: a.pretrained})
	}
	return a.saveParts(ctx, r, parts...)
}

// listenToFill gives f the trainer's requests until stop is called.
func (a *agent) listenToFill(f *fill) (stop func()) {
	stopping := make(chan struct{})
	var listening sync.WaitGroup
	listening.Go(func() { f.listen(a.link.requests, stopping) })
	return func() {
		close(stopping)
		listening.Wait()
	}
}

func (a *agent) saveParts(ctx context.Context, r *request, parts ...checkpoint.Part) (reply, error) {
	if !r.Background {
		return a.saveBlocking(ctx, r, parts...)
	}
	pending, err := a.saver.Save(ctx, checkpoint.SaveRequest{Status: r.Status, Parts: parts, Async: true, Began: r.began})
	if pending == nil {
		return reply{}, a.withUnheard(err)
	}
	// An error beside it is an earlier upload's. That save is durable in the cache, and
	// waitForSaves fails if the store still lacks it.
	a.pending = pending
	return reply{Earlier: newFailure(a.withUnheard(nil))}, nil
}

// withUnheard adds the failures that the trainer has not got, once.
func (a *agent) withUnheard(err error) error {
	err, a.unheard = errors.Join(a.unheard, err), nil
	return err
}

func (a *agent) saveBlocking(ctx context.Context, r *request, parts ...checkpoint.Part) (reply, error) {
	pending, err := a.saver.Save(ctx, checkpoint.SaveRequest{Status: r.Status, Parts: parts, Began: r.began})
	if err != nil {
		return reply{}, err
	}
	info, err := pending.WaitLocal(ctx)
	if err != nil {
		return reply{}, err
	}
	a.saved = &info
	return reply{Checkpoint: a.Describe(info)}, nil
}

// waitForSaves fails if the last save did. The failures before it are Earlier.
func (a *agent) waitForSaves(ctx context.Context) (reply, error) {
	var lastErr error
	if a.pending != nil {
		info, err := a.pending.Wait(ctx)
		a.pending, lastErr = nil, err
		if err == nil {
			a.saved = &info
		}
	}
	// An abort ends the saves, and so this wait.
	result := reply{Earlier: newFailure(a.withUnheard(a.saver.Flush(context.WithoutCancel(ctx))))}
	if a.saved != nil {
		result.Checkpoint = a.Describe(*a.saved)
	}
	return result, lastErr
}

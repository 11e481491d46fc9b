package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// RemoveOptions configure [Store.Remove].
type RemoveOptions struct {
	// DryRun only checks that the checkpoints could be removed, and writes nothing.
	DryRun bool
}

// Remove deletes the numbered checkpoints, also if their manifests are unreadable, and
// returns them oldest first. It deletes none if one is missing, pinned, or the base of a
// checkpoint that stays.
//
// Removing the newest checkpoint fences the root's writer, whose next save may build on it.
func (s Store) Remove(ctx context.Context, numbers []int64, options RemoveOptions) (removed []Info, err error) {
	ctx, end := s.begin(ctx)
	defer end()
	p, err := s.takeCensusForRemoval(ctx, options.DryRun)
	if err != nil {
		return nil, err
	}
	newest := newestOf(p.infos).Number
	numbers = slices.Clone(numbers)
	for i, n := range numbers {
		if n == Newest {
			numbers[i] = newest
		}
	}
	doomed, err := s.selectForRemoval(p.infos, numbers)
	if err != nil || options.DryRun {
		return doomed, err
	}
	if slices.Contains(numbers, newest) {
		p, doomed, err = s.prepareToRemoveNewest(ctx, numbers)
		if err != nil {
			return nil, err
		}
	}

	defer p.emitEvent(time.Now(), &err)
	for i, info := range slices.Backward(doomed) { // so that no delta outlives its base
		reprieve, err := p.delete(ctx, info)
		if err == nil && reprieve != "" {
			err = fmt.Errorf("checkpoint %d stays: it is %s", info.Number, reprieve)
		}
		if err != nil {
			return doomed[i+1:], err
		}
	}
	return doomed, sweep(ctx, p.ledger, p.census)
}

func (s Store) takeCensusForRemoval(ctx context.Context, dryRun bool) (*pruner, error) {
	root, err := s.ledger().Tree.Identify(ctx)
	if err != nil {
		return nil, err
	}
	p := &pruner{store: s, ledger: ledger.New(root, nil), dryRun: dryRun, known: map[int64]Info{}}
	return p, p.takeCensus(ctx)
}

// selectForRemoval returns the numbered ones among infos, or every reason to refuse.
func (s Store) selectForRemoval(infos []Info, numbers []int64) (doomed []Info, refusal error) {
	for _, n := range numbers {
		if !slices.ContainsFunc(infos, func(info Info) bool { return info.Number == n }) {
			return nil, fmt.Errorf("%w numbered %d in %s", ErrNoCheckpoint, n, s.FS)
		}
	}
	for _, info := range infos {
		if !slices.Contains(numbers, info.Number) {
			continue
		}
		doomed = append(doomed, info)
		if info.Pinned {
			refusal = errors.Join(refusal, fmt.Errorf("checkpoint %d is pinned; unpin it first", info.Number))
		}
		var children []int64
		for _, other := range infos {
			if slices.Contains(other.Ancestors, info.Number) && !slices.Contains(numbers, other.Number) {
				children = append(children, other.Number)
			}
		}
		if len(children) > 0 {
			refusal = errors.Join(refusal, fmt.Errorf("checkpoint %d is the base of %v, which would not load without it", info.Number, children))
		}
	}
	if refusal != nil {
		return nil, refusal
	}
	return doomed, nil
}

// prepareToRemoveNewest fences the writer, and selects again from what it has left. It holds
// the checkpoint that will be the newest, which a running prune may have planned to delete,
// and keeps the writer's cache from bringing back the one that goes.
func (s Store) prepareToRemoveNewest(ctx context.Context, numbers []int64) (*pruner, []Info, error) {
	saver, err := s.fenceWriter(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer saver.Close() // it has nothing in the background
	p, err := s.takeCensusForRemoval(ctx, false)
	if err != nil {
		return nil, nil, err
	}
	doomed, err := s.selectForRemoval(p.infos, numbers)
	if err != nil {
		return nil, nil, err
	}
	if newest := newestOf(p.infos).Number; slices.Contains(numbers, newest) {
		if err := saver.writer.Ledger.Notes.AddRemoval(ctx, saver.writer.Owner, newest); err != nil {
			return nil, nil, err
		}
	}
	staying := slices.DeleteFunc(slices.Clone(p.infos), func(info Info) bool { return slices.Contains(numbers, info.Number) })
	if successor := newestOf(staying); successor.Number != 0 {
		err = saver.writer.Ledger.Marks.Hold(ctx, successor.Number, saver.writer.Claimed())
	}
	if errors.Is(err, ErrNoCheckpoint) {
		err = fmt.Errorf("a prune is deleting the checkpoint that would be the newest; let one finish, and try again: %v", err) //nolint:errorlint // those to remove do exist
	}
	return p, doomed, err
}

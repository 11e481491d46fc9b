package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/upload"
)

// RemoveOptions configure [Store.Remove].
type RemoveOptions struct {
	// DryRun only checks that the checkpoints could be removed, and writes nothing.
	DryRun bool
}

// Remove deletes the numbered checkpoints, also if their manifests are unreadable, and
// returns them oldest first. It deletes none if one is missing, pinned, or the base of a
// checkpoint that stays, and such a refusal changes nothing.
//
// Removing the newest checkpoint fences the root's writer, whose next save may build on it.
// That is refused while a writer's cache may hold newer saves, which only Rollback gives up.
// It does give up the saves to memory.
func (s Store) Remove(ctx context.Context, numbers []int64, options RemoveOptions) (removed []Info, err error) {
	ctx, end := s.begin(ctx)
	defer end()
	p, err := s.takeCensusForRemoval(ctx, true)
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
	if err == nil && slices.Contains(numbers, newest) {
		err = protectSuccessor(p.infos, numbers, func(n int64) error { return p.ledger.Marks.CheckNotDoomed(ctx, n) })
		err = errors.Join(err, protectCachedSaves(ctx, p.ledger, p.infos, numbers))
	}
	switch {
	case err != nil:
		return nil, err
	case options.DryRun:
		return doomed, nil
	case slices.Contains(numbers, newest):
		return s.removeWithNewest(ctx, numbers)
	}
	return s.removeNumbers(ctx, numbers, func(*pruner) error { return nil })
}

// removeNumbers selects again, from a census that counts. prepare runs before the first deletion.
func (s Store) removeNumbers(ctx context.Context, numbers []int64, prepare func(*pruner) error) (removed []Info, err error) {
	p, err := s.takeCensusForRemoval(ctx, false)
	if err != nil {
		return nil, err
	}
	doomed, err := s.selectForRemoval(p.infos, numbers)
	if err == nil {
		err = prepare(p)
	}
	if err != nil {
		return nil, err
	}
	defer p.emitEvent(time.Now(), &err)
	readable := slices.DeleteFunc(slices.Clone(p.infos), func(info Info) bool { return info.UUID == "" || slices.Contains(numbers, info.Number) })
	for i, info := range slices.Backward(doomed) { // so that no delta outlives its base
		// A cache brings back what is newer than the store's newest checkpoint.
		if !info.Abandoned && info.Number > newestOf(readable).Number {
			if err := p.ledger.Notes.AddRemoval(ctx, ledger.Removal{Number: info.Number, UUID: info.UUID}); err != nil {
				return doomed[i+1:], err
			}
		}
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

// removeWithNewest fences the writer first, which leaves its cached saves recoverable.
func (s Store) removeWithNewest(ctx context.Context, numbers []int64) ([]Info, error) {
	saver, err := s.fenceWriter(ctx)
	if err != nil {
		return nil, err
	}
	defer saver.Close() // it has nothing in the background
	root, owner := saver.writer.Ledger, saver.writer.Owner
	return s.removeNumbers(ctx, numbers, func(p *pruner) error {
		// A writer with a cache may have opened between the first check and the fence.
		if err := protectCachedSaves(ctx, root, p.infos, numbers); err != nil {
			return err
		}
		if err := protectSuccessor(p.infos, numbers, func(n int64) error { return root.Marks.Hold(ctx, n, owner.Opened) }); err != nil {
			return err
		}
		if _, err := memory.GiveUp(ctx, root, owner); err != nil {
			return err
		}
		return upload.ForgetOvertaken(ctx, root, owner)
	})
}

// protectCachedSaves refuses while a cache may hold newer saves. They may build on what is removed, and
// nothing says whether the user wants them. An unreadable manifest has already ruined what builds on it.
func protectCachedSaves(ctx context.Context, root ledger.Ledger, infos []Info, numbers []int64) error {
	if !slices.ContainsFunc(infos, func(info Info) bool { return info.UUID != "" && slices.Contains(numbers, info.Number) }) {
		return nil
	}
	mayHold, err := upload.MayHoldNewerSaves(ctx, root)
	if mayHold {
		return errors.New("the newest checkpoint stays, because a writer's cache may hold newer saves; " +
			"to keep them, let a job with that cache finish its uploads and close; to give them up, run `ckpt rollback` first")
	}
	return err
}

// protectSuccessor runs protect on the checkpoint that will be the newest, which a running prune may have planned to delete.
func protectSuccessor(infos []Info, numbers []int64, protect func(n int64) error) (err error) {
	staying := slices.DeleteFunc(slices.Clone(infos), func(info Info) bool { return slices.Contains(numbers, info.Number) })
	if successor := newestOf(staying); successor.Number != 0 {
		err = protect(successor.Number)
	}
	if errors.Is(err, ErrNoCheckpoint) {
		return fmt.Errorf("a prune is deleting the checkpoint that would be the newest; let one finish, and try again: %v", err) //nolint:errorlint // those to remove do exist
	}
	return err
}

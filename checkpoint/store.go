package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/rehearse/realroot"
	"github.com/ckpt/ckpt/internal/wait"
)

// Newest stands for the newest checkpoint that no rollback has abandoned, wherever a
// number is asked for.
const Newest int64 = 0

// A Store reads and tidies the checkpoints under one root. It is safe beside the root's
// writer, whom only Rollback fences, and Remove if it is given the newest checkpoint.
type Store struct {
	FS fs.FS
	// Logger hears of fallbacks and of trouble that fails no call. It may be nil.
	Logger *slog.Logger
	// Progress, if set, is called often and never concurrently within an operation.
	Progress func(Progress)
	// Events, if set, is told of what has happened. It may be called from several
	// goroutines at once, must return soon, and must not call a Saver.
	Events func(Event)
}

// Progress is how many bytes a save, load, check or copy has moved. Total is an
// estimate, and never less than Done.
type Progress struct{ Done, Total int64 }

// ledger is the way by which every write of a Store reaches its root.
func (s Store) ledger() ledger.Ledger {
	return ledger.New(atomicfs.Tree{FS: realroot.Guard(s.FS)}, nil)
}

func (s Store) logger() *slog.Logger { return cmp.Or(s.Logger, slog.New(slog.DiscardHandler)) }

// begin returns the context for one call, under which retries are logged and a
// commit that is under way may outlast ctx by a moment.
func (s Store) begin(ctx context.Context) (_ context.Context, end func()) {
	return wait.WithLinger(s.watchRetries(ctx))
}

func (s Store) newMeter() *chunk.Meter {
	if s.Progress == nil {
		return nil
	}
	return chunk.NewMeter(func(done, total int64) { s.Progress(Progress{done, total}) })
}

// List returns the committed checkpoints, oldest first, with their annotations. It reads
// none of their data.
func (s Store) List(ctx context.Context) ([]Info, error) {
	infos, _, err := s.list(s.watchRetries(ctx))
	return infos, err
}

func (s Store) list(ctx context.Context) ([]Info, ledger.Rollbacks, error) {
	infos := []Info{}
	rollbacks, err := s.ledger().Slots.ReadAll(ctx, func(slot ledger.Slot) { infos = append(infos, s.describeSlot(slot)) })
	if err != nil {
		return nil, nil, err
	}
	slices.SortFunc(infos, func(a, b Info) int { return cmp.Compare(a.Number, b.Number) })
	marks, err := s.ledger().Marks.Read(ctx)
	for i := range infos {
		infos[i].applyMarks(marks)
		infos[i].Abandoned = rollbacks.Abandons(infos[i].Number)
	}
	if err == nil && len(infos) > 0 {
		_, err = s.applyAnnotations(ctx, s.ledger(), infos)
	}
	return infos, rollbacks, err
}

// Pin exempts a checkpoint, and those it reads from, from pruning. Once it has
// returned nil, not even a prune that is already running deletes them.
func (s Store) Pin(ctx context.Context, number int64) error {
	ctx = s.watchRetries(ctx)
	slot, err := s.readNumberOrNewest(ctx, number)
	if err != nil {
		return err
	}
	return s.ledger().Marks.Pin(ctx, slot.Number)
}

// Unpin undoes Pin. A checkpoint that is not pinned stays as it is.
func (s Store) Unpin(ctx context.Context, number int64) error {
	ctx = s.watchRetries(ctx)
	slot, err := s.readNumberOrNewest(ctx, number)
	if err != nil {
		return err
	}
	return s.ledger().Marks.Unpin(ctx, slot.Number)
}

func (s Store) markDamaged(ctx context.Context, root ledger.Ledger, n int64) {
	if err := root.Marks.SetDamaged(ctx, n); err != nil {
		s.logger().Warn("could not mark a damaged checkpoint", "number", n, "error", err)
	}
}

// readNumberOrNewest returns a committed checkpoint, or ErrNoCheckpoint.
func (s Store) readNumberOrNewest(ctx context.Context, number int64) (ledger.Slot, error) {
	if number != Newest {
		return s.ledger().Slots.ReadCheckpoint(ctx, number)
	}
	slot, err := s.ledger().Slots.ReadNewest(ctx, nil)
	if err == nil && !slot.IsCheckpoint() {
		err = s.errEmpty()
	}
	return slot, err
}

func (s Store) errEmpty() error { return fmt.Errorf("%w in %s", ErrNoCheckpoint, s.FS) }

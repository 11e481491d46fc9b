package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

var errNoMemory = errors.New("saves to memory need a folder for them, such as /dev/shm/ckpt")

// SaveToMemory saves to Options.MemoryDir, and so outlasts the process but not its host. It takes no number and makes
// no call to the store. A load of the newest takes the save, if all ranks' shares are found and the store has nothing newer.
//
// It reports false, and captures nothing, if the last one is still being written or copied. One that is Last waits instead.
// A part may be captured while a durable save still holds its previous snapshot, and the next durable save is no delta.
func (s *Saver) SaveToMemory(ctx context.Context, request SaveRequest) (hasBegun bool, _ error) {
	if s.memory == nil {
		return false, errNoMemory
	}
	began := cmp.Or(request.Began, time.Now())
	release, err := s.takeTurn(ctx)
	if err != nil {
		s.SkipSaveToMemory()
		return false, err
	}
	defer release()
	if err := s.checkCanSave(); err != nil {
		return false, err
	}
	return s.memory.Save(ctx, memory.Request{
		Status: request.Status, Async: request.Async, IsLast: request.Last, Began: began, Skip: s.SkipSaveToMemory,
		Capture: func() (memory.Captured, error) { return s.captureForMemory(ctx, request) },
		Done: func(save format.Summary, err error) {
			event := newEvent(EventMemory, began, s.store.describe(save), err)
			event.Stall = save.Timing.Stall
			s.store.emit(event)
		},
	})
}

func (s *Saver) captureForMemory(ctx context.Context, request SaveRequest) (memory.Captured, error) {
	err := errors.Join(checkParts(request.Parts), request.Status.Validate())
	if slices.ContainsFunc(request.Parts, Part.isContinuer) {
		err = errors.New("a part that builds on its last save cannot be saved to memory")
	}
	if s.previous != nil {
		s.previous.parts = nil // they now track their changes from this capture
	}
	c := s.newCapture(request.Parts, request.Async)
	if err == nil {
		err = s.snapshotParts(ctx, c, nil)
	}
	return memory.Captured{Draft: &c.Draft, Release: c.release}, err
}

// SkipSaveToMemory takes the place of SaveToMemory on a rank that has no state to give it. All ranks must count alike.
func (s *Saver) SkipSaveToMemory() {
	s.memory.Skip()
	s.store.emit(Event{Kind: EventSkip})
}

// A MemoryStatus tells of one rank's saves to memory.
type MemoryStatus struct {
	// Saved, Skipped and Failed count them, and Step is that of the last one saved.
	Saved, Skipped, Failed, Step int64
	// IsBusy means that a save would now be skipped, or wait.
	IsBusy bool
	// HasDiverged means that the last one is not finite, and that no durable save has followed.
	HasDiverged bool
	// NeedsLockstep is set for several ranks without MemoryCopies, which cannot agree on what to skip. A save then waits
	// instead, and a restart finds a step that all have only if none begins a save before all have written the last.
	// Blocking saves between steps that have an all-reduce ensure that.
	NeedsLockstep bool
}

// Memory tells how the saves to memory have gone. It never waits.
func (s *Saver) Memory() MemoryStatus { return MemoryStatus(s.memory.Status()) }

// FreeMemoryAtClose makes Close free the saves to memory even if the store lacks their steps, if this Saver has made any.
func (s *Saver) FreeMemoryAtClose() { s.freesMemory.Store(true) }

// A Leftover is what a job that has died has left in memory for one root.
type Leftover struct {
	Path  string
	Bytes int64
	// Age is the time since it was last written.
	Age time.Duration
}

// FreeMemory frees those of this user's leftovers in a MemoryDir that mayFree agrees to. It never offers a running job's.
func FreeMemory(dir string, mayFree func(Leftover) bool) error {
	return slots.Sweep(dir, func(left slots.Leftover) bool { return mayFree(Leftover(left)) })
}

// loadFromMemory returns the zero Info, and perhaps why, if the memory has nothing to go on from.
func (l loader) loadFromMemory(ctx context.Context) (info Info, lost, err error) {
	loaded, err := l.memory.Load(ctx, l.op, l.held.Unstored(), func(m *format.Manifest, folder chunk.Folder) (err error) {
		held := tier.Offers{{Copies: map[string]chunk.Folder{m.UUID: folder}}}
		c, err := l.store.openManifest(ctx, m, held, []*format.Manifest{m})
		info, err = l.restore(ctx, c, err)
		return err
	})
	info.Source, info.Path = loaded.Source, ""
	return info, loaded.Lost, err
}

package checkpoint

import (
	"context"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/retryhook"
)

// An EventKind says what an [Event] is about. Later releases may add kinds.
type EventKind string

// The kinds of Event.
const (
	// EventSave ends a save: it is durable, in the store or the cache, or it has failed.
	EventSave EventKind = "save"
	// EventMemory ends a save to memory: it is in this host's, or it has failed.
	EventMemory EventKind = "memory"
	// EventSkip is a save to memory that was skipped.
	EventSkip EventKind = "skip"
	// EventUpload ends one try at taking a save from the cache to the store.
	EventUpload EventKind = "upload"
	// EventLoad ends a load. One that finds no checkpoint is no event.
	EventLoad EventKind = "load"
	// EventUnhealthy follows the EventSave of a checkpoint that is unhealthy. Err says why.
	EventUnhealthy EventKind = "unhealthy"
	// EventFallback is a load passing over a damaged or diverged checkpoint.
	EventFallback EventKind = "fallback"
	// EventRetry is a storage call that failed, and will be tried again after Duration.
	EventRetry EventKind = "retry"
	// EventPrune ends a prune or a removal. StoredBytes is what it freed.
	EventPrune EventKind = "prune"
	// EventRollback ends a rollback. Number is the checkpoint that it went back to.
	EventRollback EventKind = "rollback"
)

// An Event is something that has happened, for monitoring. Fields that do not apply to
// its Kind are zero.
type Event struct {
	Kind         EventKind
	Number, Step int64
	// Duration is how long it took, and Stall how long a save held up training.
	Duration, Stall time.Duration
	// Bytes and StoredBytes are as in Info.
	Bytes, StoredBytes int64
	// Deleted lists the checkpoints that a prune deleted.
	Deleted []int64
	// Err is why it failed.
	Err error
}

func newEvent(kind EventKind, began time.Time, info Info, err error) Event {
	return Event{
		Kind: kind, Number: info.Number, Step: info.Status.Step, Duration: time.Since(began),
		Bytes: info.Bytes, StoredBytes: info.StoredBytes, Err: err,
	}
}

func (s Store) emit(event Event) {
	if s.Events != nil {
		s.Events(event)
	}
}

func (s Store) emitUpload(began time.Time, save format.Summary, err error) {
	s.emit(newEvent(EventUpload, began, s.describe(save), err))
}

// watchRetries returns a context under which retries are logged, and are events.
func (s Store) watchRetries(ctx context.Context) context.Context {
	ctx = retryhook.WithLogger(ctx, s.Logger)
	if s.Events == nil {
		return ctx
	}
	return retryhook.With(ctx, func(pause time.Duration, failure error) {
		s.emit(Event{Kind: EventRetry, Duration: pause, Err: failure})
	})
}

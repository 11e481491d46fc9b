package writer

import (
	"context"
	"encoding/binary"
	"os"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/journal"
)

// The trainer maps its presence file, and writes its position there after each step. That costs
// it no call, and the file still says how far it came once it has been killed.
type storedPosition struct {
	FirstStep, FirstTime int64 // times are in Unix nanoseconds
	LastStep, LastTime   int64
	Ending               int64 // an index in endings
}

var endings = []journal.Ending{"", journal.Finished, journal.Stopped, journal.Left, journal.Failed}

// readPosition returns the zero Position until the trainer has begun to train.
func readPosition(presence *os.File) (p journal.Position) {
	var stored storedPosition
	data := make([]byte, binary.Size(stored))
	if _, err := presence.ReadAt(data, 0); err != nil {
		return p
	}
	if _, err := binary.Decode(data, binary.NativeEndian, &stored); err != nil || stored.FirstTime == 0 {
		return p
	}
	p.First = journal.Point{Step: stored.FirstStep, Time: time.Unix(0, stored.FirstTime)}
	p.Last = journal.Point{Step: stored.LastStep, Time: time.Unix(0, stored.LastTime)}
	if 0 <= stored.Ending && stored.Ending < int64(len(endings)) {
		p.Ending = endings[stored.Ending]
	}
	return p
}

// A record keeps the journal of the trainer's start.
type record struct {
	recorder *journal.Recorder
	presence *os.File

	mu     sync.Mutex
	isGone bool
}

func (j *Job) startRecord(ctx context.Context, presence *os.File, predecessor *journal.Point) *record {
	r := &record{presence: presence}
	r.recorder = journal.NewRecorder(ctx, j.store.FS, journal.Options{Position: r.position, Predecessor: predecessor, ByClock: true})
	j.closers = append(j.closers, r.close)
	return r
}

func (r *record) position() journal.Position {
	p := readPosition(r.presence)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isGone && p.Ending == "" {
		p.Ending = journal.Killed
	}
	return p
}

// observe hears of a rollback before the trainer does, and so while its position is still the old one.
func (r *record) observe(event checkpoint.Event) {
	switch {
	case event.Kind == checkpoint.EventSave:
		r.recorder.Saved(event.Step, event.Duration, event.Stall, event.Err == nil)
	case event.Kind == checkpoint.EventMemory:
		r.recorder.Saved(event.Step, event.Duration, event.Stall, false)
	case event.Kind == checkpoint.EventUnhealthy:
		r.recorder.FoundUnhealthy(event.Err)
	case event.Kind == checkpoint.EventRollback && event.Err == nil:
		if p := readPosition(r.presence); !p.First.Time.IsZero() {
			r.recorder.RolledBack(p.Last.Step, event.Step, event.Duration)
		}
	}
}

func (r *record) close() error {
	r.mu.Lock()
	r.isGone = true
	r.mu.Unlock()
	r.recorder.Close()
	return nil
}

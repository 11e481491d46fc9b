package journal

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// By the clock, a record is renewed after a fiftieth of the time that its start has run, within these bounds.
	// So if a whole machine is lost, its record misses at most about that share.
	shortestPause, longestPause = time.Second, 2 * time.Minute
	// lastWrite bounds how long the end of a job waits for its record.
	lastWrite = 2 * time.Second
)

// A Recorder keeps the record of one start up to date, in the background.
type Recorder struct {
	Options
	fsys    fs.FS
	saved   chan struct{}
	cancel  context.CancelFunc
	closing chan struct{}
	closed  chan struct{}

	mu        sync.Mutex
	start     Start
	lastStall struct {
		began time.Time
		took  time.Duration
	}
	markEvery int // saves

	// Only the goroutine uses these.
	// written is the last version that was tried, and current the last that succeeded.
	written, current file
	last             []byte
}

// Options are those of a Recorder.
type Options struct {
	// Position is called from the Recorder's own goroutine. Nothing is written until it has a First.
	Position func() Position
	// Predecessor may be nil.
	Predecessor *Point
	// ByClock renews the record between saves too.
	ByClock bool
}

// NewRecorder starts a Recorder, which must be closed.
func NewRecorder(ctx context.Context, fsys fs.FS, options Options) *Recorder {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	r := &Recorder{
		Options: options, fsys: fsys, cancel: cancel, saved: make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{}),
		start: Start{Predecessor: options.Predecessor, Lowest: -1}, markEvery: 1,
	}
	go r.run(ctx)
	return r
}

// Saved takes a save that has just ended, well or not.
func (r *Recorder) Saved(step int64, took, stall time.Duration, isDurable bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, began := &r.start, time.Now().Add(-took)
	s.Stall, s.LongestStall = s.Stall+stall, max(s.LongestStall, stall)
	r.lastStall.began, r.lastStall.took = began, stall
	if !isDurable {
		return
	}
	s.Saves, s.SaveTime = s.Saves+1, s.SaveTime+took
	if s.Saves%r.markEvery == 0 {
		r.mark(Mark{Point: Point{step, began}})
	}
	select {
	case r.saved <- struct{}{}:
	default:
	}
}

// FoundUnhealthy takes a save that is unhealthy. It is written with the next save, or at the end.
func (r *Recorder) FoundUnhealthy(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.start.Unhealthy, r.start.LastUnhealthy = r.start.Unhealthy+1, why.Error()
}

// RolledBack takes a rollback that has just been made.
func (r *Recorder) RolledBack(from, to int64, took time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.start.RolledBack += from - to
	r.start.RollbackTime += took
	if r.start.Lowest < 0 || to < r.start.Lowest {
		r.start.Lowest = to
	}
	r.mark(Mark{Point{from, time.Now()}, &to})
}

// mark makes room by dropping every second save, or else the oldest rollback.
func (r *Recorder) mark(m Mark) {
	marks := append(r.start.Marks, m)
	if len(marks) > mostMarks {
		saves := 0
		marks = slices.DeleteFunc(marks, func(m Mark) bool {
			if m.BackTo == nil {
				saves++
			}
			return m.BackTo == nil && saves%2 == 1
		})
		r.markEvery *= 2
	}
	r.start.Marks = marks[max(0, len(marks)-mostMarks):]
}

// Close writes the record a last time, unless the store is slow.
func (r *Recorder) Close() {
	close(r.closing)
	timeout := time.AfterFunc(lastWrite, r.cancel)
	defer timeout.Stop()
	<-r.closed
	r.cancel()
}

func (r *Recorder) run(ctx context.Context) {
	defer close(r.closed)
	var written time.Time
	for {
		wait.Yield(ctx, "")
		isLast, s := wait.IsClosed(r.closing), r.snapshot()
		hasBegun := !s.First.Time.IsZero()
		if hasBegun && (isLast || time.Since(written) >= shortestPause) {
			written = time.Now()
			_ = r.write(ctx, s) // the next version will say all that this one does
		}
		if isLast {
			return
		}
		var clock <-chan time.Time
		if r.ByClock && hasBegun {
			clock = time.After(min(max(time.Since(s.First.Time)/50, shortestPause), longestPause))
		} else if r.ByClock {
			clock = time.After(shortestPause / 4)
		}
		select {
		case <-clock:
		case <-r.saved:
		case <-r.closing:
		}
	}
}

func (r *Recorder) snapshot() Start {
	position := r.Position()
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.start
	s.Position, s.Marks = position, slices.Clone(s.Marks)
	if s.Lowest < 0 || s.First.Step < s.Lowest {
		s.Lowest = s.First.Step
	}
	if !r.lastStall.began.Before(s.Last.Time) {
		s.StallAtEnd = r.lastStall.took
	}
	return s
}

// write removes the old version only once the new one stands.
func (r *Recorder) write(ctx context.Context, s Start) error {
	if r.written.number == 0 {
		if err := r.takeNumber(ctx); err != nil {
			return err
		}
	}
	s.Number = r.written.number
	data, err := json.Marshal(s)
	if err != nil || slices.Equal(data, r.last) {
		return err
	}
	r.written.version++
	if err := fs.WriteFile(ctx, r.fsys, r.written.path(), data); err != nil {
		return err
	}
	old := r.current
	r.current, r.last = r.written, data
	if old.version == 0 {
		return nil
	}
	return r.fsys.Remove(ctx, old.path())
}

// takeNumber also removes the oldest records, and the versions that a crash has left behind.
func (r *Recorder) takeNumber(ctx context.Context) error {
	files, err := listFiles(ctx, r.fsys)
	if err != nil {
		return err
	}
	r.written = file{number: 1, writer: uuid.NewString()}
	if len(files) > 0 {
		r.written.number += files[len(files)-1].number
	}
	for i, f := range files {
		// The newest version may be cut short, so the one before it stays too.
		isOutdated := i+2 < len(files) && files[i+2].number == f.number && files[i+2].writer == f.writer
		if isOutdated || f.number <= r.written.number-mostStarts {
			_ = r.fsys.Remove(ctx, f.path()) // the next start will try again
		}
	}
	return nil
}

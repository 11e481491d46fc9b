package memory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/receipt"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/wait"
	"github.com/ckpt/ckpt/trainstatus"
)

// lastSaveWait is how long a job's last save waits for the copies of the one before, and again for its round.
const lastSaveWait = time.Second

// Status has the fields of checkpoint.MemoryStatus.
type Status struct {
	Saved, Skipped, Failed, Step       int64
	IsBusy, HasDiverged, NeedsLockstep bool
}

// A Request is one save to memory.
type Request struct {
	Status        trainstatus.Status
	Async, IsLast bool
	Began         time.Time
	// Either Skip is called, which must call the Memory's, or Capture.
	Skip    func()
	Capture func() (Captured, error)
	// Done hears how the write has gone, before Save or Settle returns.
	Done func(format.Summary, error)
}

// Captured is one rank's state, ready to be written.
type Captured struct {
	Draft   *receipt.Draft
	Release func()
}

// A flight is a save on its way: into its slot, to the other hosts, and through the round that confirms it.
type flight struct {
	written, copied, landed chan struct{}
	// ctx is that of all but the write, and interrupt ends it.
	ctx       context.Context
	interrupt context.CancelFunc
	err       error // of the write
}

// interruptAfter returns once the flight, which may be nil, is over. It gives the copies, and then the round, so much time.
func (f *flight) interruptAfter(copyTime, roundTime time.Duration) {
	if f == nil {
		return
	}
	<-f.written
	wait.Yield(f.ctx, "")
	select {
	case <-f.copied:
	case <-time.After(copyTime):
	}
	wait.Yield(f.ctx, "")
	select {
	case <-f.landed:
	case <-time.After(roundTime):
	}
	wait.Yield(f.ctx, "")
	f.interrupt()
	<-f.landed
	wait.Yield(f.ctx, "")
}

// Status never waits.
func (m *Memory) Status() Status {
	if m == nil {
		return Status{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	status := m.status
	status.IsBusy = status.IsBusy || m.calls+1 < m.resumeAt
	status.NeedsLockstep = m.needsLockstep()
	return status
}

// needsLockstep is true of ranks that hear nothing of each other's saves. Each relies on the others to
// have written one save by the time that it begins the next, so none may skip on its own.
func (m *Memory) needsLockstep() bool { return m.link == nil && m.writer.Group.WorldSize > 1 }

func (m *Memory) update(change func()) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

// Skip counts a save that is not made.
func (m *Memory) Skip() {
	m.update(func() {
		m.calls++
		m.status.Skipped++
	})
}

// ForgetDivergence is for a durable save, a load or a rollback, whose own health counts from then on.
func (m *Memory) ForgetDivergence() { m.update(func() { m.status.HasDiverged = false }) }

// Settle returns once the last save is in its slot, or has failed.
func (m *Memory) Settle(ctx context.Context) error {
	if m == nil || m.last == nil {
		return nil
	}
	return wait.For(ctx, m.last.written)
}

// Save reports false for a save that it skips.
func (m *Memory) Save(ctx context.Context, request Request) (hasBegun bool, _ error) {
	wait.Yield(ctx, "")
	switch {
	case request.IsLast:
		m.last.interruptAfter(lastSaveWait, lastSaveWait)
	case m.needsLockstep():
		m.last.interruptAfter(0, 0) // it has only its write
	case m.Status().IsBusy:
		request.Skip()
		return false, nil
	}
	record, keep, err := m.draft(request.Status)
	var captured Captured
	if err == nil {
		captured, err = m.capture(request)
	}
	if err != nil {
		m.update(func() { m.status.Failed++ })
		m.warnOfNews(failedSave, err)
		return false, err
	}
	f := &flight{written: make(chan struct{}), copied: make(chan struct{}), landed: make(chan struct{})}
	f.ctx, f.interrupt = context.WithCancel(m.background)
	m.last, m.supersededBy = f, record.Place.Next
	m.update(func() { m.status.IsBusy = true })
	var stall time.Duration
	if request.Async {
		ctx, stall = m.background, time.Since(request.Began)
	}
	go func() {
		defer close(f.landed)
		defer f.interrupt()
		slot, err := m.write(ctx, record, keep, captured)
		summary := record.Receipt.Summarize()
		summary.Timing.Stall = cmp.Or(stall, time.Since(request.Began))
		request.Done(summary, err)
		f.err = err
		close(f.written)
		if err == nil {
			m.sendCopies(f.ctx, slot, record, keep)
		}
		close(f.copied)
		if m.link != nil {
			m.confirm(f.ctx)
			m.update(func() { m.status.IsBusy = false })
		}
	}()
	if request.Async {
		return true, nil
	}
	<-f.written
	return f.err == nil, m.takeNoRoom(f.err)
}

// takeNoRoom returns err, or else a lack of room that no call has returned yet.
func (m *Memory) takeNoRoom(err error) error {
	m.update(func() { err, m.noRoom = cmp.Or(err, m.noRoom), nil })
	return err
}

func (m *Memory) draft(status trainstatus.Status) (_ *slots.Record, keep slots.ID, _ error) {
	w := m.writer
	id := slots.ID{Writer: w.Owner.Writer, Opened: w.Owner.Opened, Step: status.Step}
	m.update(func() {
		m.calls++
		id.Call, keep = m.calls, m.keep
	})
	return &slots.Record{
		ID: id, Rank: w.Group.Rank, Place: slots.Place{Head: m.head, Committed: w.Committed(), Next: w.Next()},
		Receipt: &format.Manifest{
			Version: format.Version, UUID: commit.UUIDOf(w.Owner.Writer+" in memory", id.Call), Writer: w.Owner.Writer,
			Time: time.Now().UTC(), Status: status.Clone(), WorldSize: w.Group.WorldSize,
		},
	}, keep, m.takeNoRoom(nil)
}

func (m *Memory) capture(request Request) (Captured, error) {
	captured, err := request.Capture()
	if err != nil {
		return captured, err
	}
	// To compare replicas would cost another pass over them. Every durable save does.
	for i := range captured.Draft.Snapshots {
		captured.Draft.Snapshots[i].Shards = nil
	}
	if err := m.folder.Reserve(m.writer.Group.Rank, captured.Draft.Size()); err != nil {
		captured.Release()
		return captured, err
	}
	return captured, nil
}

func (m *Memory) write(ctx context.Context, record *slots.Record, keep slots.ID, captured Captured) (slots.Slot, error) {
	slot, err := m.folder.Fill(ctx, record, keep, func(slot slots.Slot) error {
		return captured.Draft.Write(ctx, atomicfs.Tree{FS: slot}, ".", record.Receipt)
	})
	captured.Release()
	if err != nil {
		err = fmt.Errorf("save step %d to memory: %w", record.ID.Step, err)
	}
	m.noteTrouble(failedSave, err)
	m.update(func() {
		m.status.IsBusy = m.link != nil
		if err != nil {
			m.status.Failed++
			return
		}
		m.status.Saved++
		m.status.Step, m.status.HasDiverged = record.ID.Step, record.Receipt.Health.Is(health.Diverged)
		if m.link == nil {
			m.keep = record.ID
		}
	})
	return slot, err
}

const failedSave = "a save to memory has failed"

// noteTrouble takes the result of work in the background.
func (m *Memory) noteTrouble(what string, err error) {
	if errors.Is(err, slots.ErrNoRoom) {
		m.update(func() { m.noRoom = err })
	}
	m.warnOfNews(what, err)
}

// warnOfNews warns only of the first failure in a row, as there may be one at every step.
func (m *Memory) warnOfNews(what string, err error) {
	var isNews bool
	m.update(func() { isNews, m.troubles[what] = err != nil && !m.troubles[what], err != nil })
	if isNews && m.background.Err() == nil {
		m.logger.Warn(what, "error", err)
	}
}

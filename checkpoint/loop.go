package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"math"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/checkpoint/internal/meeting"
	"github.com/ckpt/ckpt/internal/journal"
	"github.com/ckpt/ckpt/trainstatus"
)

// LoopOptions say when a Loop saves. It always saves at the end, and on SIGTERM.
type LoopOptions struct {
	// EverySteps saves whenever the completed steps are a multiple of it.
	EverySteps int64
	// Every saves when so much time has passed since the last save.
	Every time.Duration
	// MemoryEvery saves to memory whenever the completed steps are a multiple of it, and also after the first step and on
	// SIGTERM. Training waits while the state is copied into its slot. It needs Options.MemoryDir, and then defaults to 1.
	MemoryEvery int64
	// Async makes the saves of EverySteps and Every asynchronous.
	Async bool
	// Grace is how long after SIGTERM the Loop still waits for a store or a rank that makes no
	// progress. It never costs a step that has finished, or a save that is moving bytes.
	// The default is 25 seconds, which fits the 30 of Kubernetes and torchrun.
	//
	// With several ranks, each reads from the store every Grace/8, or Every/4 if that is shorter,
	// to hear of a call for a save, and twice more after a step of two such intervals or more. So
	// the Loop may train a few more steps after the signal. If steps then slow down sharply, the
	// ranks agree again on an earlier step, which can double the time before the save.
	Grace time.Duration
	// MaxFailedSaves is how many periodic saves in a row may fail, each with a
	// warning, before the Loop ends. ErrFenced and a failed last save always end it.
	MaxFailedSaves int
	// OnDiverged, if set, takes the place of ending with ErrDiverged. The Loop rolls back to the last
	// healthy checkpoint, calls it with 1, 2 or 3, saves what it has changed and goes on.
	// After three attempts from one step it gives up. It also saves before its first step.
	OnDiverged func(attempt int)
}

// A Loop is a training loop that resumes where it stopped. Range over Steps, or over
// Epochs with Batches inside, and then check Err. An iteration counts as complete
// when its body returns; leaving the loop by break saves nothing more.
//
// While it runs it catches SIGTERM. If any rank gets one, all save at the same step
// and end with ErrStopped. Once a save has found weights that are not finite, all end with ErrDiverged.
type Loop struct {
	// Status is saved with every checkpoint. The Loop advances Step, Epoch and
	// Position; the rest is the trainer's to set. Metrics go only into the next checkpoint.
	Status trainstatus.Status
	// Resumed is the checkpoint that was loaded. Its Source is empty on a fresh start.
	Resumed Info

	ctx     context.Context
	saver   *Saver
	options LoopOptions
	parts   []Part

	err        error
	running    bool
	isComplete bool // whether the run has reached its total
	unsaved    bool // whether the state is newer than latest, or than the store's
	latest     *Pending
	// triedMetrics are those of the last save, until the state moves on. A second try needs them.
	triedMetrics trainstatus.Metrics
	// hasMemorySave means that one has been tried.
	hasMemorySave bool
	lastSave      time.Time
	signals       chan os.Signal
	signalled     atomic.Bool
	failedSaves   int // in a row
	rollbackTo    *int64
	healing       healing
	meetings      *meeting.Run // nil between runs
	record        *journal.Progress
}

// Resume loads the newest checkpoint, if there is one, and returns a Loop that goes
// on from it and saves the same parts. The Loop ends when ctx does.
func (s *Saver) Resume(ctx context.Context, options LoopOptions, parts ...Part) (*Loop, error) {
	if options.EverySteps < 0 || options.Every < 0 || options.Grace < 0 || options.MaxFailedSaves < 0 || options.MemoryEvery < 0 {
		return nil, errors.New("loop options must not be negative")
	}
	if options.MemoryEvery > 0 && s.memory == nil {
		return nil, errNoMemory
	}
	if s.memory != nil {
		options.MemoryEvery = cmp.Or(options.MemoryEvery, 1)
	}
	options.Grace = cmp.Or(options.Grace, 25*time.Second)
	info, err := s.LoadCheckpoint(ctx, parts...)
	if err != nil && !errors.Is(err, ErrNoCheckpoint) {
		return nil, err
	}
	l := &Loop{unsaved: err == nil && info.Number == 0, ctx: ctx, saver: s, options: options, parts: parts, signals: make(chan os.Signal, 1)}
	l.goOnFrom(info)
	return l, nil
}

func (l *Loop) goOnFrom(info Info) {
	l.Status, l.Resumed, l.lastSave = info.Status.Clone(), info, time.Now()
	if !l.unsaved || l.Status.Metrics == nil {
		l.Status.Metrics = trainstatus.Metrics{}
	}
}

// Err returns what ended the loop early, or nil if nothing has.
func (l *Loop) Err() error { return l.err }

// Rollback makes the loop drop the current iteration once its body returns, and go on from
// checkpoint number, as [Saver.Rollback] does. Status and Resumed are then that
// checkpoint's. All ranks must call it in the same iteration. A failure ends the loop.
//
// It also takes effect if the body then breaks. Outside a loop, it waits for the next to start.
func (l *Loop) Rollback(number int64) { l.rollbackTo = &number }

func (l *Loop) rollBackIfAsked() {
	if l.rollbackTo == nil || l.err != nil {
		return
	}
	number, cause := *l.rollbackTo, l.healing.cause
	l.rollbackTo, l.healing.cause = nil, nil
	info, err := l.saver.Rollback(l.ctx, number, l.parts...)
	if err == nil {
		l.latest, l.unsaved, l.triedMetrics = nil, false, nil
		l.goOnFrom(info)
		l.record.RollBack(l.Status.Step)
	}
	if cause != nil && err == nil {
		err = l.heal()
	} else if cause != nil {
		err = errors.Join(cause, err)
	}
	l.err = err
}

// Steps yields the number of completed steps until it reaches total.
func (l *Loop) Steps(total int64) iter.Seq[int64] {
	return l.count(&l.Status.Step, total, true, func() {})
}

// Epochs yields the number of completed epochs until it reaches total. An epoch that
// was interrupted is yielded again, and Batches then goes on from where it was.
func (l *Loop) Epochs(total int64) iter.Seq[int64] {
	return l.count(&l.Status.Epoch, total, false, func() { l.Status.Position = 0 })
}

// Batches yields the position within an epoch until it reaches total. Each batch is
// a step. It ends early if the loop does, so check Err before end-of-epoch work.
func (l *Loop) Batches(total int64) iter.Seq[int64] {
	return l.count(&l.Status.Position, total, true, func() { l.Status.Step++ })
}

func (l *Loop) count(counter *int64, total int64, isStep bool, advance func()) iter.Seq[int64] {
	return func(yield func(int64) bool) {
		if l.running {
			l.iterate(counter, total, isStep, advance, yield)
			return
		}
		defer l.startRun()()
		l.rollBackIfAsked()
		if l.err == nil && *counter < total {
			l.err = l.saveStart()
		}
		for l.err == nil {
			isBreak := l.iterate(counter, total, isStep, advance, yield)
			if !isBreak && l.rollbackTo == nil && l.err == nil {
				l.err = l.healOrKeep(l.finish())
				l.isComplete = l.rollbackTo == nil
			}
			l.rollBackIfAsked()
			if isBreak || l.isComplete || l.err != nil {
				return
			}
			l.err = l.healOrKeep(l.afterIteration(false)) // a stop must not wait for another step
		}
	}
}

// iterate also ends at a failure, and when a rollback is asked for. That is left to the outermost
// loop, since the end of an epoch must run before the rollback, and not on its state.
func (l *Loop) iterate(counter *int64, total int64, isStep bool, advance func(), yield func(int64) bool) (isBreak bool) {
	for l.err == nil && l.rollbackTo == nil && *counter < total {
		isBreak = !yield(*counter)
		if isBreak || l.err != nil || l.rollbackTo != nil {
			return isBreak
		}
		*counter++
		advance()
		l.unsaved, l.triedMetrics = true, nil
		l.record.Reach(l.Status.Step)
		l.err = l.healOrKeep(l.afterIteration(isStep))
	}
	return false
}

// startRun watches for SIGTERM and for the other ranks, until end is called.
func (l *Loop) startRun() (end func()) {
	l.running, l.isComplete = true, false
	l.meetings = l.saver.meetings.Start(l.saver.store.watchRetries(l.ctx), meeting.Options{
		Grace: l.options.Grace, Every: l.options.Every, StepsToSave: l.stepsToSave(), HasCache: len(l.saver.tiers) > 0,
		IsSignalled: l.signalled.Load, IsTimeToSave: l.isTimeToSave,
	})
	if l.saver.writer.Group.Rank == 0 {
		l.record = journal.StartProgress(l.ctx, l.saver.store.FS, l.Status.Step)
	}
	signal.Notify(l.signals, syscall.SIGTERM)
	ended := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() { l.awaitSIGTERM(ended) })
	return func() {
		l.record.End(l.ending())
		signal.Stop(l.signals)
		close(ended)
		watching.Wait()
		l.meetings.End(l.err == nil && !l.isComplete, l.err != nil && !errors.Is(l.err, ErrStopped))
		l.running, l.meetings, l.record = false, nil, nil
	}
}

func (l *Loop) ending() journal.Ending {
	switch {
	case errors.Is(l.err, ErrStopped):
		return journal.Stopped
	case l.err != nil:
		return journal.Failed
	case l.isComplete:
		return journal.Finished
	}
	return journal.Left
}

func (l *Loop) awaitSIGTERM(ended <-chan struct{}) {
	// A signal still counts if the run before reached its total before the ranks could stop.
	if !l.signalled.Load() {
		select {
		case <-l.signals:
		case <-ended:
			return
		}
		l.signalled.Store(true)
	}
	l.meetings.Stop()
}

func (l *Loop) afterIteration(isStep bool) error {
	if err := context.Cause(l.ctx); err != nil {
		return err
	}
	if every := l.options.MemoryEvery; isStep && every > 0 && (l.Status.Step%every == 0 || !l.hasMemorySave) {
		if err := l.saveToMemory(false); err != nil {
			return err
		}
	}
	isDue := isStep && l.options.EverySteps > 0 && l.Status.Step%l.options.EverySteps == 0
	agreed := l.meetings.Pass(l.ctx, meeting.Iteration{IsSaveDue: isDue, StepsToSave: l.stepsToSave(), LastSave: l.lastSave})
	l.saver.skipSaves(agreed.MissedSaves)
	switch err := agreed.Failure; {
	case err != nil && !l.mayGoOnAfter(err):
		return err
	case agreed.Stop:
		_ = l.saveToMemory(true) // the store may still take it
		return cmp.Or(l.saveAndFlush(SaveRequest{Last: true}), ErrStopped)
	case agreed.Save || isDue:
		return l.countFailure(l.save(SaveRequest{Async: l.options.Async}))
	case err != nil && l.isTimeToSave():
		// Without a meeting the ranks cannot agree on a step for it.
		l.lastSave = time.Now()
		return l.countFailure(err)
	case err != nil:
		l.saver.store.logger().Warn("could not reach the other ranks; training goes on", "error", err)
	}
	return nil
}

// saveToMemory fails only until both slots have been filled, which shows that all hosts have room. The other ranks would not hear of a later failure, which costs no durable save.
func (l *Loop) saveToMemory(isLast bool) error {
	if l.options.MemoryEvery == 0 {
		return nil
	}
	began := time.Now()
	l.hasMemorySave = true
	_, err := l.saver.SaveToMemory(l.ctx, SaveRequest{Status: l.Status, Parts: l.parts, Last: isLast})
	l.record.Save(l.Status.Step, began, false)
	if l.saver.Memory().Saved < 2 {
		return err
	}
	return nil
}

// stepsToSave returns how many more steps it takes for a save by the step to be due.
func (l *Loop) stepsToSave() int64 {
	if l.options.EverySteps == 0 {
		return math.MaxInt64
	}
	return l.options.EverySteps - l.Status.Step%l.options.EverySteps
}

func (l *Loop) isTimeToSave() bool {
	// A save is where the ranks act on a divergence.
	return l.saver.Diverged() != nil || l.saver.Memory().HasDiverged || l.options.Every > 0 && time.Since(l.lastSave) >= l.options.Every
}

func (l *Loop) mayGoOnAfter(err error) bool {
	isFinal := errors.Is(err, ErrFenced) || errors.Is(err, ErrDiverged) || errors.Is(err, errClosed) || errors.Is(err, meeting.ErrMissedStop) || errors.Is(err, grace.ErrOver)
	return l.options.MaxFailedSaves > 0 && l.ctx.Err() == nil && !isFinal
}

// countFailure takes the result of a periodic save, and returns what ends the loop.
func (l *Loop) countFailure(err error) error {
	if err == nil {
		l.failedSaves = 0
		return nil
	}
	l.failedSaves++
	if !l.mayGoOnAfter(err) || l.failedSaves > l.options.MaxFailedSaves {
		return err
	}
	l.saver.store.logger().Warn("a save failed; training goes on", "failures", l.failedSaves, "of", l.options.MaxFailedSaves, "error", err)
	return nil
}

func (l *Loop) save(request SaveRequest) (err error) {
	request.Status, request.Parts, request.Began = l.Status, l.parts, time.Now()
	// Ties go to the newer, so a repeated score would cost the best checkpoint.
	defer clear(l.Status.Metrics)
	l.triedMetrics = maps.Clone(l.Status.Metrics)
	if err := l.awaitVerdict(); err != nil {
		return err
	}
	defer func() { l.record.Save(l.Status.Step, request.Began, l.latest != nil) }()
	// A save that is durable in the cache has not failed, however its upload fares.
	l.latest, err = l.saver.save(l.ctx, request, hasNoUpload)
	l.unsaved, l.lastSave = l.latest == nil, time.Now()
	if err == nil && !request.Async {
		return l.awaitVerdict()
	}
	return err
}

// finish makes the save at the end, unless a periodic one has just done that.
func (l *Loop) finish() (err error) {
	mustSave := l.unsaved
	if l.options.MaxFailedSaves > 0 {
		// The last periodic save may have failed, and not all ranks need know that.
		mustSave, err = l.saver.agreeOnLastSave(l.ctx, l.unsaved || l.waitForLatest() != nil)
	}
	switch {
	case err != nil:
		return err
	case mustSave:
		if len(l.Status.Metrics) == 0 && len(l.triedMetrics) > 0 {
			l.Status.Metrics = l.triedMetrics
		}
		return l.saveAndFlush(SaveRequest{})
	}
	return cmp.Or(l.waitForLatest(), l.awaitVerdict())
}

// saveAndFlush returns once the state as it is now is in the store. Only that save
// matters here; Close reports the failures before it.
func (l *Loop) saveAndFlush(request SaveRequest) error {
	if err := l.save(request); err != nil {
		return err
	}
	return l.waitForLatest()
}

func (l *Loop) waitForLatest() error {
	if l.latest == nil {
		return nil
	}
	_, err := l.latest.Wait(l.ctx)
	return err
}

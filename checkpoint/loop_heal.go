package checkpoint

import (
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/internal/wait"
)

// maxHealAttempts is how often in a row a Loop goes back to one step.
const maxHealAttempts = 3

// healing is how a Loop has fared with OnDiverged.
type healing struct {
	// cause is the divergence that the next rollback is for, or nil.
	cause    error
	step     int64
	attempts int
}

// awaitVerdict returns the divergence that the last save has found. All ranks get the same
// answer, since each waits for that save to be written.
func (l *Loop) awaitVerdict() error {
	if l.latest == nil || wait.For(l.ctx, l.latest.written) != nil {
		return nil
	}
	return l.saver.Diverged()
}

// healOrKeep turns a divergence into a rollback, if the Loop is to heal itself.
func (l *Loop) healOrKeep(err error) error {
	if !errors.Is(err, ErrDiverged) {
		return err
	}
	l.record.Diverge(err)
	if l.options.OnDiverged == nil {
		return err
	}
	if step := l.saver.history.ResumableStep(); step != l.healing.step {
		l.healing = healing{step: step}
	}
	if l.healing.attempts == maxHealAttempts {
		return fmt.Errorf("gave up after %d attempts: %w", maxHealAttempts, err)
	}
	l.healing.cause = err
	l.Rollback(Newest)
	return nil
}

// heal follows the rollback. It saves what OnDiverged has changed, for a restart and the next attempt.
func (l *Loop) heal() error {
	l.healing.attempts++
	l.saver.store.logger().Warn("training has diverged, and goes back", "step", l.Status.Step, "attempt", l.healing.attempts)
	l.options.OnDiverged(l.healing.attempts)
	return l.countFailure(l.save(SaveRequest{}))
}

// saveStart gives the run a step to go back to, with what the trainer has set since the load.
// It also makes a step from memory durable.
func (l *Loop) saveStart() error {
	if l.latest != nil || l.options.OnDiverged == nil && (l.Resumed.Source == "" || l.Resumed.Number != 0) {
		return nil
	}
	return l.countFailure(l.save(SaveRequest{Async: l.options.Async}))
}

// Package rehearse is `ckpt rehearse`. It runs a few steps of a trainer unbroken, twice, and
// then with kills and restarts, and compares what the trainer reports after each step.
package rehearse

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
)

// Options say what to rehearse.
type Options struct {
	Command []string
	// Steps is how many are compared. In a loop of the trainer's own, each save counts as one.
	Steps int
	// Scratch is where the folder for the trainer's roots is made.
	Scratch string
	// Output takes all that the trainer prints.
	Output io.Writer
	Logger *slog.Logger
}

// A Verdict says whether the trainer resumes exactly.
type Verdict string

// The verdicts.
const (
	Exact         Verdict = "exact"
	Differs       Verdict = "differs"
	NotRepeatable Verdict = "not-repeatable"
)

// A Result is what a rehearsal has found.
type Result struct {
	Verdict Verdict `json:"verdict"`
	// Step is the first at which the Paths differ. It is nil if the verdict is Exact.
	Step   *int64   `json:"step"`
	Paths  []string `json:"paths"`
	Causes []string `json:"causes"`
	// Steps is how many were compared, and Kills the steps after which the trainer was killed.
	Steps int     `json:"steps"`
	Kills []int64 `json:"kills"`
	// StartOver names the variables that a restart did not bring back, and that have had no effect so far.
	StartOver []string `json:"start_over"`
	// Repeatable judges only the paths that were the same in both unbroken runs, if some were not.
	Repeatable *Result `json:"repeatable,omitempty"`
}

// Run fails if the trainer cannot even be run unbroken.
func Run(ctx context.Context, options Options) (Result, error) {
	s, err := newStage(options)
	if err != nil {
		return Result{}, err
	}
	defer s.close()

	first, err := s.runUnbroken(ctx, "unbroken run 1 of 2")
	if ctx.Err() == nil && s.roots.wasReadTooEarly() {
		first, err = s.runUnbroken(ctx, "unbroken run 1 of 2 again, since it read its root before it opened it")
	}
	if err != nil {
		return Result{}, err
	}
	second, err := s.runUnbroken(ctx, "unbroken run 2 of 2")
	if err != nil {
		return Result{}, err
	}

	base := newBaseline(first, second)
	resumed, err := s.runBroken(ctx, base)
	if err != nil {
		return Result{}, err
	}
	resumed.Steps = len(first.saves)
	result, ok := base.notRepeatable()
	if !ok {
		return resumed, nil
	}
	result.Steps, result.Kills, result.Repeatable = resumed.Steps, resumed.Kills, &resumed
	return result, nil
}

func (s *stage) runUnbroken(ctx context.Context, title string) (life, error) {
	s.Logger.Info(title)
	if err := s.roots.empty(); err != nil {
		return life{}, err
	}
	l, err := s.start(ctx, s.Steps)
	switch {
	case err != nil:
		return life{}, err
	case l.failure != nil:
		return life{}, fmt.Errorf("the trainer failed without being killed: %w", l.failure)
	case len(l.saves) < 2:
		return life{}, errors.New("the trainer must save at two steps or more, through the Python package's Saver, Store or plug-ins")
	}
	return l, nil
}

// runBroken stops at the first difference.
func (s *stage) runBroken(ctx context.Context, base baseline) (Result, error) {
	if err := s.roots.empty(); err != nil {
		return Result{}, err
	}
	result := newResult(Exact)
	done := 0
	for _, end := range endsOfLives(len(base.saves)) {
		if done == 0 {
			s.Logger.Info("run with kills")
		} else {
			result.Kills = append(result.Kills, base.saves[done-1].step)
			s.Logger.Info("killed; starting again", "after_step", base.saves[done-1].step)
		}
		l, err := s.start(ctx, end-done)
		if err != nil {
			return Result{}, err
		}
		if base.judge(&result, l, done, end); result.Verdict != Exact {
			break
		}
		done = end
	}
	return result, nil
}

// endsOfLives returns how many saves have been made when each life ends. The lives differ in
// length, so that the kills fall on different places in an accumulation or a short epoch.
func endsOfLives(saves int) []int {
	ends := []int{1, min(saves/3+1, saves), max(2*saves/3+1, 1), saves}
	slices.Sort(ends)
	return slices.Compact(ends)
}

func newResult(verdict Verdict) Result {
	return Result{Verdict: verdict, Paths: []string{}, Causes: []string{}, Kills: []int64{}, StartOver: []string{}}
}

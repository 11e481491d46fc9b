package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/roots"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/journal"
)

// A Run is one root that [Store.Status] found.
type Run struct {
	// Root is its path or URL.
	Root string
	// Checkpoints is what List returned, and Newest the last of them that is neither
	// abandoned, diverged nor known to be damaged. Its Number is 0 if there is none.
	Checkpoints []Info
	Newest      Info
	// SaveTime is the median of the last few checkpoints'. Stall is the longest, of those that
	// are kept and of all saves since the last start. Both are 0 if no checkpoint has any.
	SaveTime, Stall time.Duration
	// Starts counts those of training loops. Goodput is the share of their time that went into steps which were kept.
	Starts  int64
	Goodput float64
	// Problem is why the root could not be read, or what is wrong in it.
	Problem error
}

// Status finds the roots at and up to eight folders below the Store's, and lists them in
// parallel. It does not look inside a root for others. A folder that cannot be read is
// returned as a Run with a Problem, unless it is the Store's own.
func (s Store) Status(ctx context.Context) ([]Run, error) {
	runs, err := roots.Describe(s.watchRetries(ctx), s.FS, func(ctx context.Context, fsys fs.FS, unlisted error) Run {
		if unlisted != nil {
			return Run{Root: fsys.String(), Problem: unlisted}
		}
		root := s
		root.FS = fsys
		return root.describeRun(ctx)
	})
	slices.SortFunc(runs, func(a, b Run) int { return cmp.Compare(a.Root, b.Root) })
	return runs, err
}

func (s Store) describeRun(ctx context.Context) Run {
	run := Run{Root: s.FS.String()}
	run.Checkpoints, run.Problem = s.List(ctx)
	if run.Problem != nil {
		return run
	}
	var saveTimes []time.Duration
	for _, info := range run.Checkpoints {
		if info.SaveTime > 0 {
			saveTimes, run.Stall = append(saveTimes, info.SaveTime), max(run.Stall, info.Stall)
		}
		switch {
		case info.Abandoned:
		case info.Problem != nil:
			run.Problem = errors.Join(run.Problem, info.Problem)
		case info.canResume():
			run.Newest = info
		}
	}
	run.SaveTime = recentMedian(saveTimes)
	starts, err := journal.Read(ctx, s.FS)
	if len(starts) > 0 {
		report := journal.Summarize(starts)
		run.Starts, run.Goodput, run.Stall = report.Starts, report.Goodput(), max(run.Stall, starts[len(starts)-1].LongestStall)
	}
	run.Problem = errors.Join(run.Problem, err, newestOf(run.Checkpoints).verdict().Err(), s.checkRunCanResume(ctx, run.Newest))
	return run
}

func recentMedian(durations []time.Duration) time.Duration {
	const recent = 5
	if len(durations) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(durations[max(0, len(durations)-recent):]))
	return sorted[len(sorted)/2]
}

// checkRunCanResume looks for the files of the newest checkpoint, and reads none of them.
func (s Store) checkRunCanResume(ctx context.Context, newest Info) error {
	if newest.Number == 0 {
		return nil
	}
	err := s.ledger().Objects.CheckNumberPresent(ctx, newest.Number)
	if errors.Is(err, ErrNoCheckpoint) { // it has been pruned in favour of a newer one
		return nil
	}
	return err
}

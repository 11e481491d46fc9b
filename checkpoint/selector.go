package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/keep"
	"github.com/ckpt/ckpt/health"
)

// A Selector picks a checkpoint. The zero value picks the newest.
type Selector struct{ by keep.Selector }

// ParseSelector accepts a checkpoint's number or the name of its folder, "latest", "healthy",
// "step=STEP", "best=METRIC:min" and "best=METRIC:max".
func ParseSelector(text string) (Selector, error) {
	parsed, err := keep.ParseSelector(text)
	return Selector{parsed}, err
}

// Select returns the number that selector picks, or Newest for "latest". It picks no
// abandoned or damaged checkpoint by its step or its metric, no diverged one by its metric, and
// the newer of two that tie.
// If none fits, the error is ErrNoCheckpoint.
func (s Store) Select(ctx context.Context, selector Selector) (int64, error) {
	if !selector.by.ByStep && !selector.by.Healthy && selector.by.Metric == "" {
		return selector.by.Number, nil
	}
	infos, err := s.List(ctx)
	if err != nil {
		return 0, err
	}
	if selector.by.ByStep {
		return s.selectStep(infos, selector.by.Step)
	}
	if selector.by.Healthy {
		return s.selectHealthy(infos)
	}
	return s.selectBest(infos, selector)
}

func (s Store) selectHealthy(infos []Info) (int64, error) {
	for _, info := range slices.Backward(infos) {
		if info.canResume() && !info.Health.Is(health.Minor) {
			return info.Number, nil
		}
	}
	return 0, fmt.Errorf("%w that is healthy in %s", ErrNoCheckpoint, s.FS)
}

func (s Store) selectStep(infos []Info, step int64) (int64, error) {
	var unfit error
	for _, info := range slices.Backward(infos) {
		switch {
		case info.UUID == "" || info.Status.Step != step:
		case info.Abandoned:
			unfit = errors.Join(unfit, fmt.Errorf("checkpoint %d has that step, but is abandoned; ask for it by number", info.Number))
		case info.Problem != nil:
			unfit = errors.Join(unfit, info.Problem)
		default:
			return info.Number, nil
		}
	}
	return 0, errors.Join(fmt.Errorf("%w of step %d in %s", ErrNoCheckpoint, step, s.FS), unfit)
}

func (s Store) selectBest(infos []Info, selector Selector) (int64, error) {
	for _, info := range infos {
		_, isMeasured := info.Status.Metrics[selector.by.Metric]
		if !info.Abandoned && info.Problem != nil && (isMeasured || info.UUID == "") {
			s.logger().Warn("the best is picked without a damaged checkpoint", "number", info.Number, "error", info.Problem)
		}
	}
	best := bestOf(infos, selector.by.Metric, selector.by.Maximize)
	if best == 0 {
		return 0, fmt.Errorf("%w with a value for metric %q in %s", ErrNoCheckpoint, selector.by.Metric, s.FS)
	}
	return best, nil
}

// bestOf returns the number of the sound checkpoint with the best metric, or 0. Ties go to the newer.
func bestOf(infos []Info, metric string, maximize bool) (best int64) {
	var bestValue float64
	for _, info := range infos {
		value, isMeasured := info.Status.Metrics[metric]
		if maximize {
			value = -value
		}
		competes := isMeasured && !math.IsNaN(value) && info.canResume()
		if competes && (best == 0 || value <= bestValue) {
			best, bestValue = info.Number, value
		}
	}
	return best
}

package ps

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps/internal/initializer"
)

// A DenseTable holds one server's share of an array of weights, with its
// optimizer. The slices in its calls cover that server's DenseRange.
//
// It is safe for concurrent use, and each call is atomic. A call that returns an
// error has changed nothing.
type DenseTable struct {
	config        DenseConfig
	place         Place
	start, len    int
	initialWeight func(i int) float32

	mu      sync.RWMutex
	state   *denseState
	scalars tableformat.Scalars
	held    map[int][]float32 // in Sync mode, the sum of each trainer's pushes
	pushes  int
}

// A denseState is the Arrays, one after another. It is not written to while a
// snapshot holds it.
type denseState struct {
	values    []float32
	snapshots atomic.Int32
}

// NewDenseTable returns a table of initial weights.
func NewDenseTable(config DenseConfig, place Place) (*DenseTable, error) {
	t := &DenseTable{config: config.WithDefaults(), place: place.withDefaults()}
	var err error
	t.initialWeight, err = initializer.Parse(string(config.Initializer))
	if err := cmp.Or(err, config.Validate(), t.place.validate()); err != nil {
		return nil, fmt.Errorf("dense table: %w", err)
	}
	start, end := DenseRange(config.Size, place)
	t.start, t.len = start, end-start
	t.Clear()
	return t, nil
}

// Config returns the table's configuration, with defaults filled in.
func (t *DenseTable) Config() DenseConfig { return t.config }

// Len returns the number of weights on this server.
func (t *DenseTable) Len() int { return t.len }

func (t *DenseTable) stateLen() int { return t.len * len(t.config.Arrays()) }

// Clear returns the table to how it started.
func (t *DenseTable) Clear() {
	values := make([]float32, t.stateLen())
	for i := range t.len {
		values[i] = t.initialWeight(t.start + i)
	}
	t.replaceState(values, tableformat.FreshScalars())
}

func (t *DenseTable) replaceState(values []float32, scalars tableformat.Scalars) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.state, t.scalars = &denseState{values: values}, scalars
	t.held, t.pushes = map[int][]float32{}, 0
}

// writableState returns the state, copying it first if a snapshot holds it. Every
// update changes every element, so copying less would save nothing.
func (t *DenseTable) writableState() []float32 {
	if t.state.snapshots.Load() > 0 {
		t.state = &denseState{values: slices.Clone(t.state.values)}
	}
	return t.state.values
}

// Pull copies the weights.
func (t *DenseTable) Pull(weights []float32) error {
	if len(weights) != t.len {
		return fmt.Errorf("pull: got room for %d floats, want %d", len(weights), t.len)
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	copy(weights, t.state.values)
	return nil
}

// Set overwrites the weights and keeps the optimizer's state.
func (t *DenseTable) Set(weights []float32) error {
	if err := rowrule.CheckDense("set", weights, t.len); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	copy(t.writableState(), weights)
	return nil
}

// Push applies a gradient or, in Sync mode, holds it for Step. Only Sync mode
// uses trainer.
func (t *DenseTable) Push(trainer int, gradient []float32) error {
	if len(gradient) != t.len {
		return fmt.Errorf("push: got %d floats, want %d", len(gradient), t.len)
	}
	if err := t.config.CheckPush(gradient); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.config.Mode != Sync {
		t.config.update(t.writableState(), &t.scalars, gradient)
		return nil
	}
	if total, ok := t.held[trainer]; ok {
		addTo(total, gradient)
	} else {
		t.held[trainer] = slices.Clone(gradient)
	}
	t.pushes++
	return nil
}

func addTo(total, values []float32) {
	for i, x := range values {
		total[i] += x
	}
}

// Step applies the mean of the pushes held in Sync mode, if there are any. They
// are summed in trainer order, so the result does not depend on who pushed first.
func (t *DenseTable) Step() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pushes == 0 {
		return
	}
	trainers := slices.Sorted(maps.Keys(t.held))
	mean := t.held[trainers[0]]
	for _, trainer := range trainers[1:] {
		addTo(mean, t.held[trainer])
	}
	for i := range mean {
		mean[i] /= float32(t.pushes)
	}
	t.config.update(t.writableState(), &t.scalars, mean)
	clear(t.held)
	t.pushes = 0
}

// SetRateScale sets the factor on the learning rate of SGD and Adam, for a
// schedule. It starts at 1, and is saved with the table.
func (t *DenseTable) SetRateScale(scale float32) error {
	if err := t.config.checkRateScale(scale); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.scalars.RateScale = scale
	return nil
}

// State returns a copy of the configuration's Arrays, one after another.
func (t *DenseTable) State() []float32 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Clone(t.state.values)
}

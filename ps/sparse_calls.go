package ps

import (
	"errors"
	"fmt"
)

// use runs a call that reads or changes rows, unless the table has failed.
func (t *SparseTable) use(call func() error) error {
	t.cut.RLock()
	defer t.cut.RUnlock()
	if err := t.failed(); err != nil {
		return err
	}
	return call()
}

// betweenCalls is use for what needs the table to stand still.
func (t *SparseTable) betweenCalls(freeze func() error) error {
	t.cut.Lock()
	defer t.cut.Unlock()
	if err := t.failed(); err != nil {
		return err
	}
	return t.countRefusal(freeze())
}

func (t *SparseTable) failed() error {
	if failure := t.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// failOn is for a call that cannot return its error. Training must not go on, or be saved, as
// if that call had worked.
func (t *SparseTable) failOn(err error) {
	if err != nil {
		t.failure.CompareAndSwap(nil, new(fmt.Errorf("the table needs a load after an earlier failure: %w", err)))
	}
}

// change is use for a call that the table may have no room for.
func (t *SparseTable) change(call func() error) error { return t.countRefusal(t.use(call)) }

func (t *SparseTable) countRefusal(err error) error {
	if errors.Is(err, ErrFull) {
		t.refused.Add(1)
	}
	return err
}

package ps

import (
	"cmp"
	"slices"
)

type heldPush struct {
	trainer   int
	keys      []uint64
	gradients []float32
}

// Push trains each key's row on its PushWidth gradients, creating the row if
// need be. A repeated key is trained once for each time, in order. Only Sync
// mode uses trainer.
//
// It refuses a push that could make a row overflow: a gradient above about 10¹⁵ (for AdaGrad,
// once divided by its show), or a count or an addend above 10³⁰. Sync mode refuses at once.
func (t *SparseTable) Push(trainer int, keys []uint64, gradients []float32) error {
	if err := cmp.Or(t.format.CheckPush(keys, gradients), t.place.checkKeys(keys)); err != nil {
		return err
	}
	return t.change(func() error {
		switch {
		case t.config.Mode == Sync:
			return t.hold(heldPush{trainer, slices.Clone(keys), slices.Clone(gradients)})
		case t.config.Mode == Geo:
			return t.pushGeo(keys, gradients)
		case t.waiting != nil:
			return t.admitAndTrain(keys, gradients)
		}
		return t.train(keys, gradients)
	})
}

func (t *SparseTable) hold(push heldPush) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.reserve(push.keys, push.gradients); err != nil {
		return err
	}
	t.held = append(t.held, push)
	return nil
}

func (t *SparseTable) admitAndTrain(keys []uint64, gradients []float32) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.endReservations()
	if err := t.reserve(keys, gradients); err != nil {
		return err
	}
	return t.train(keys, gradients)
}

// Step applies the pushes held in Sync mode, in trainer order, so the result
// does not depend on which trainer pushed first.
func (t *SparseTable) Step() {
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.endReservations()
	slices.SortStableFunc(t.held, func(a, b heldPush) int { return cmp.Compare(a.trainer, b.trainer) })
	for _, push := range t.held {
		t.failOn(t.train(push.keys, push.gradients))
	}
	t.held = nil
}

// reserve does now whatever could fail when the keys are trained. The caller holds mu.
func (t *SparseTable) reserve(keys []uint64, gradients []float32) error {
	if t.waiting != nil && t.config.Disk == nil && t.config.Memory > 0 {
		return t.reserveAdmitted(keys, gradients)
	}
	if err := t.rows.Reserve(keys); err != nil || t.waiting == nil {
		return err
	}
	return t.reserveCounts(keys)
}

func (t *SparseTable) endReservations() {
	t.rows.EndReservations()
	t.heldShows = nil
	if t.waiting != nil {
		t.waiting.cut.RLock()
		defer t.waiting.cut.RUnlock()
		t.waiting.rows.EndReservations()
	}
}

func (t *SparseTable) train(keys []uint64, gradients []float32) (err error) {
	if t.waiting != nil {
		keys, gradients, err = t.admit(keys, gradients)
	}
	if err != nil {
		return err
	}
	return t.editRows(keys, func(i int, row []float32) {
		t.format.CTR.Update(keys[i], row, nth(gradients, i, t.format.PushWidth))
	})
}

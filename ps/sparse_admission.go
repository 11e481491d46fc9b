package ps

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// With AdmitAfter, the shows of keys that have no row yet are counted in a table of their
// own, one float to a key. It is saved within the same share.

func (c SparseConfig) waitingConfig() SparseConfig {
	waiting := SparseConfig{Dim: 1, Mode: Geo, Disk: c.Disk}
	if c.Memory > 0 {
		waiting.Memory = max(c.Memory/4, minMemory/2)
	}
	return waiting.WithDefaults()
}

// withoutRows returns the keys that have no row, and where they are among keys.
func (t *SparseTable) withoutRows(keys []uint64) (missing []uint64, positions []int, err error) {
	err = t.rows.Read(keys, func(i int, row []float32) {
		if row == nil {
			positions = append(positions, i)
		}
	})
	slices.Sort(positions)
	for _, i := range positions {
		missing = append(missing, keys[i])
	}
	return missing, positions, err
}

// admit counts the shows of the keys that have no row, and leaves out of the push those that
// are still short of theirs. The caller holds mu.
func (t *SparseTable) admit(keys []uint64, gradients []float32) (admitted []uint64, theirs []float32, _ error) {
	missing, positions, err := t.withoutRows(keys)
	if err != nil || len(missing) == 0 {
		return keys, gradients, err
	}
	mustWait := make([]bool, len(keys))
	count := func(j int, shows []float32) {
		shows[0] += t.showOf(gradients, positions[j])
		mustWait[positions[j]] = shows[0] < float32(t.config.AdmitAfter)
	}
	err = t.waiting.use(func() error { return t.waiting.editRows(missing, count) })
	for i, key := range keys {
		if !mustWait[i] {
			admitted, theirs = append(admitted, key), append(theirs, nth(gradients, i, t.format.PushWidth)...)
		}
	}
	return admitted, theirs, err
}

// reserveAdmitted asks for no room for the row of a key that will go on waiting.
func (t *SparseTable) reserveAdmitted(keys []uint64, gradients []float32) error {
	missing, positions, err := t.withoutRows(keys)
	if err != nil {
		return err
	}
	counts := make([]float32, len(missing))
	if err := t.waiting.Pull(missing, counts); err != nil {
		return err
	}
	// Whole numbers are a bound on the count, in whatever order the pushes are added up.
	shows := map[uint64]float64{}
	for j, key := range missing {
		shows[key] += math.Ceil(float64(t.showOf(gradients, positions[j])))
	}
	mustWait := map[uint64]bool{}
	for j, key := range missing {
		mustWait[key] = math.Ceil(float64(counts[j]))+t.heldShows[key]+shows[key] < float64(t.config.AdmitAfter)
	}
	if err := t.rows.Reserve(slices.DeleteFunc(slices.Clone(keys), func(key uint64) bool { return mustWait[key] })); err != nil {
		return err
	}
	if err := t.reserveMissing(missing); err != nil {
		return err
	}
	if t.heldShows == nil {
		t.heldShows = map[uint64]float64{}
	}
	for key, pushed := range shows {
		t.heldShows[key] += pushed
	}
	return nil
}

// reserveCounts is for those of the keys that have no row.
func (t *SparseTable) reserveCounts(keys []uint64) error {
	missing, _, err := t.withoutRows(keys)
	if err != nil {
		return err
	}
	return t.reserveMissing(missing)
}

// reserveMissing is reserveCounts for keys that are known to have no row.
func (t *SparseTable) reserveMissing(missing []uint64) error {
	if err := t.waiting.use(func() error { return t.waiting.rows.Reserve(missing) }); err != nil {
		return fmt.Errorf("keys that wait for admission: %w", err)
	}
	return nil
}

func (t *SparseTable) showOf(gradients []float32, i int) float32 {
	return max(nth(gradients, i, t.format.PushWidth)[PushShow], 0)
}

// checkHeldKeysFit refuses a shrink after which the held pushes could not be applied, because
// more of their keys would wait than the counts have room for. The caller holds mu.
func (t *SparseTable) checkHeldKeysFit(shrinkRow func(row []float32) (keep bool)) error {
	if t.waiting == nil || t.config.Disk != nil || t.config.Memory == 0 {
		return nil
	}
	rowless, scratch := map[uint64]bool{}, make([]float32, t.format.RowWidth)
	for _, push := range t.held {
		err := t.rows.Read(push.keys, func(i int, row []float32) {
			copy(scratch, row)
			if row == nil || !shrinkRow(scratch) {
				rowless[push.keys[i]] = true
			}
		})
		if err != nil {
			return err
		}
	}
	if room := t.waiting.maxRowsInMemory(); int64(len(rowless)) > room {
		return fmt.Errorf("%w: after a shrink, %d keys of this step's pushes would wait for admission, and its memory budget holds %d; shrink between steps", ErrFull, len(rowless), room)
	}
	return nil
}

// forgetWaiting sets every count back to zero, which needs no room on the disk. The caller holds mu.
func (t *SparseTable) forgetWaiting() {
	t.waiting.Clear()
	for _, push := range t.held {
		_ = t.reserveCounts(push.keys) // see checkHeldKeysFit
	}
}

// captureWaiting adds the counts to meta, and returns their files.
func (t *SparseTable) captureWaiting(ctx context.Context, req checkpoint.CaptureRequest, meta *tableformat.SparseMeta) (*checkpoint.Snapshot, error) {
	if t.waiting == nil {
		return &checkpoint.Snapshot{Release: func() {}}, nil
	}
	req.Delta = meta.Parent != ""
	snapshot, err := t.waiting.Capture(ctx, req)
	if err != nil {
		return nil, err
	}
	meta.Waiting = snapshot.Meta
	for i := range snapshot.Files {
		snapshot.Files[i].Name = tableformat.WaitingFilePrefix + snapshot.Files[i].Name
	}
	return snapshot, nil
}

// openWaiting returns the counts in a stored table, or nil if it has none.
func (s *Stored) openWaiting() (*Stored, error) {
	waiting := &Stored{Servers: s.Servers}
	for _, chain := range s.chains {
		layers, err := tableformat.OpenWaiting(chain)
		if err != nil || layers == nil {
			return nil, err
		}
		config, err := configOf(layers)
		if err != nil {
			return nil, err
		}
		waiting.chains, waiting.Rows = append(waiting.chains, layers), waiting.Rows+layers[len(layers)-1].Rows
		waiting.Sparse = &config
	}
	return waiting, nil
}

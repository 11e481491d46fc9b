package gpu

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/gpu/internal/engine"
)

// PullSparse reads the rows of a batch. keys and values have one slice for each
// slot, and each key fills 3+Dim floats: show, click, weight and embedding. An
// embedding that does not exist yet reads as zeros, and so does all of key 0,
// which is padding.
//
// Any other key that is not in the pass is an [ErrBadBatch].
func (c *Cache) PullSparse(keys [][]uint64, values [][]float32) error {
	return c.withOpenPass("pull", func(rows engine.Pass) error {
		return c.pull(rows, keys, values, c.checkSlices(keys, values))
	})
}

// pull takes what is wrong with the batch, if anything, since the other workers of a group must learn that.
func (c *Cache) pull(rows engine.Pass, keys [][]uint64, values [][]float32, refusal error) error {
	switch {
	case c.group != nil:
		return c.group.Pull(rows, keys, values, refusal)
	case refusal != nil:
		return refusal
	}
	return rows.Pull(keys, values)
}

// PushSparseGrad trains the rows of a batch. gradients is laid out like the
// values of PullSparse: a positive show, a click, and the gradients of the loss
// for the weight and the embedding. Gradients are multiplied by batchSize, which
// undoes a loss averaged over the batch.
//
// The rows pushed for one key are cut to multiples of 2⁻³², summed exactly and
// applied once. Those of key 0 are ignored. A key outside the pass, a show that
// is not positive or a value that is not finite is an [ErrBadBatch].
//
// In a group, the batches of all workers are summed and applied as one, or all refused.
func (c *Cache) PushSparseGrad(keys [][]uint64, gradients [][]float32, batchSize int) error {
	return c.withOpenPass("push", func(rows engine.Pass) error {
		return c.push(rows, keys, gradients, batchSize, c.checkSlices(keys, gradients))
	})
}

func (c *Cache) push(rows engine.Pass, keys [][]uint64, gradients [][]float32, batchSize int, refusal error) error {
	if batchSize != 0 || countKeys(keys) > 0 { // a worker's share of a batch may be empty
		refusal = cmp.Or(checkBatchSize(batchSize), refusal)
	}
	switch {
	case c.group != nil:
		return c.group.Push(rows, keys, gradients, batchSize, refusal)
	case refusal != nil:
		return refusal
	}
	return rows.Push(keys, gradients, batchSize)
}

// A DeviceBatch is a batch in the memory of one of the cache's GPUs.
type DeviceBatch struct {
	// Device is the CUDA ordinal of that GPU. The memory and the stream belong to
	// its primary context, the one that the CUDA runtime uses.
	Device int
	// Stream is a CUstream, or 0 for the default stream. The cache touches the
	// batch only after the work already queued there.
	Stream uintptr
	// Slots has one entry for each of the cache's slots.
	Slots []DeviceSlot
}

// A DeviceSlot is one slot of a [DeviceBatch].
type DeviceSlot struct {
	Len    int    // the number of keys
	Keys   uint64 // the device address of Len uint64s
	Values uint64 // the device address of Len×(3+Dim) float32s: values or gradients
}

// A devicePass is a pass on GPUs.
type devicePass interface {
	PullDevice(batch DeviceBatch) error
	PushDevice(batch DeviceBatch, batchSize int) error
	Download(batch DeviceBatch, withValues bool) (keys [][]uint64, values [][]float32, err error)
	Upload(batch DeviceBatch, values [][]float32) error
}

// PullSparseDevice is PullSparse for a batch that stays on the GPU, unless it has to reach the
// other workers of a group. It returns when the values are written, so any stream may then use them.
func (c *Cache) PullSparseDevice(batch DeviceBatch) error {
	return c.withOpenPass("pull", func(rows engine.Pass) error {
		onDevice, err := c.checkDeviceBatch(rows, batch)
		if err != nil {
			return c.pull(rows, nil, nil, err)
		}
		if c.group == nil {
			return onDevice.PullDevice(batch)
		}
		keys, values, err := onDevice.Download(batch, false)
		if err := c.pull(rows, keys, values, err); err != nil {
			return err
		}
		return onDevice.Upload(batch, values)
	})
}

// PushSparseGradDevice is PushSparseGrad for a batch that is on the GPU. It
// returns when the rows are trained, so the batch may then be reused.
func (c *Cache) PushSparseGradDevice(batch DeviceBatch, batchSize int) error {
	return c.withOpenPass("push", func(rows engine.Pass) error {
		onDevice, err := c.checkDeviceBatch(rows, batch)
		if err != nil {
			return c.push(rows, nil, nil, batchSize, err)
		}
		if c.group != nil {
			keys, gradients, err := onDevice.Download(batch, true)
			return c.push(rows, keys, gradients, batchSize, err)
		}
		if err := checkBatchSize(batchSize); err != nil {
			return err
		}
		return onDevice.PushDevice(batch, batchSize)
	})
}

func (c *Cache) withOpenPass(operation string, work func(engine.Pass) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkInPass(); err != nil {
		return wrapError(operation, err)
	}
	if c.pass.ending {
		return wrapError(operation, errPassEnding)
	}
	return wrapError(operation, work(c.pass.rows))
}

func (c *Cache) checkDeviceBatch(rows engine.Pass, batch DeviceBatch) (devicePass, error) {
	onDevice, ok := rows.(devicePass)
	if !ok {
		return nil, errors.New("the host back end cannot use device pointers")
	}
	counts := make([]int, len(batch.Slots))
	for i, slot := range batch.Slots {
		counts[i] = slot.Len
		if slot.Len != 0 && (slot.Keys == 0 || slot.Values == 0 || slot.Keys%8 != 0 || slot.Values%4 != 0) {
			return nil, fmt.Errorf("%w: Slots[%d] has a null or misaligned pointer", ErrBadBatch, i)
		}
	}
	return onDevice, c.checkCounts(counts)
}

func (c *Cache) checkSlices(keys [][]uint64, values [][]float32) error {
	if err := c.checkCounts(engine.Counts(keys)); err != nil {
		return err
	}
	if len(values) != len(keys) {
		return fmt.Errorf("%w: it has keys for %d slots but values for %d", ErrBadBatch, len(keys), len(values))
	}
	for i, slot := range c.config.Slots {
		if want := len(keys[i]) * slot.Width(); len(values[i]) != want {
			return fmt.Errorf("%w: the %d keys of keys[%d] need %d floats, %d each, not %d",
				ErrBadBatch, len(keys[i]), i, want, slot.Width(), len(values[i]))
		}
	}
	return nil
}

func (c *Cache) checkCounts(counts []int) error {
	if len(counts) != len(c.config.Slots) {
		return fmt.Errorf("%w: it has %d slots, but the cache has %d", ErrBadBatch, len(counts), len(c.config.Slots))
	}
	room := engine.MaxBatchValues
	for i, slot := range c.config.Slots {
		if counts[i] < 0 || counts[i] > room/slot.Width() {
			return fmt.Errorf("%w: a length of %d is negative, or takes the batch past %d floats", ErrBadBatch, counts[i], engine.MaxBatchValues)
		}
		room -= counts[i] * slot.Width()
	}
	return nil
}

func checkBatchSize(batchSize int) error {
	if batchSize < 1 {
		return fmt.Errorf("%w: batch size %d is not positive", ErrBadBatch, batchSize)
	}
	return nil
}

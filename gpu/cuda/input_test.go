package cuda_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/internal/mem"
)

// A trainer plays a GPU program that has its own stream and memory.
type trainer struct {
	t      testing.TB
	device *driver.Device
}

func newTrainer(t testing.TB, ordinal int) trainer {
	cuda, err := driver.Load(library(t))
	require.NoError(t, err)
	device, err := cuda.Open(ordinal)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, device.Close()) })
	return trainer{t, device}
}

func (tr trainer) do(work func(*driver.Op)) { require.NoError(tr.t, tr.device.Do(work)) }

// upload queues the copy of a batch to the device, and does not wait for it.
func (tr trainer) upload(keys [][]uint64, values [][]float32) gpu.DeviceBatch {
	allKeys := mem.Bytes(slices.Concat(keys...))
	data := slices.Concat(allKeys, mem.Bytes(slices.Concat(values...)))
	var memory driver.Pointer
	tr.do(func(op *driver.Op) {
		memory = op.Alloc(len(data))
		op.Upload(memory, data)
	})
	tr.t.Cleanup(func() { tr.do(func(op *driver.Op) { op.Sync(); op.Free(memory) }) })

	batch := gpu.DeviceBatch{Device: tr.device.Ordinal, Stream: tr.device.Stream()}
	keysAt, valuesAt := memory, memory+uint64(len(allKeys))
	for i := range keys {
		batch.Slots = append(batch.Slots, gpu.DeviceSlot{Len: len(keys[i]), Keys: keysAt, Values: valuesAt})
		keysAt += uint64(8 * len(keys[i]))
		valuesAt += uint64(4 * len(values[i]))
	}
	return batch
}

func (tr trainer) download(batch gpu.DeviceBatch, floats int) []float32 {
	values := make([]float32, floats)
	tr.do(func(op *driver.Op) { op.Download(mem.Bytes(values), batch.Slots[0].Values) })
	return values
}

func TestDevicePointers(t *testing.T) {
	for name, devices := range map[string][]int{"one": {0}, "several": several(t, 3)} {
		t.Run(name, func(t *testing.T) {
			batches := cachetest.Batches(2, cachetest.Options(nil).Slots, 3, 500)
			want, got := cachetest.NewJob(t, cachetest.Options(cachetest.Reference)), cachetest.NewJob(t, cachetest.Options(on(t, devices...)))
			want.Begin(batches...)
			got.Begin(batches...)
			for i, b := range batches {
				tr := newTrainer(t, devices[i%len(devices)])
				wantPulled, pulled := want.Train(b), tr.upload(b.Keys, b.Blank())
				err := got.PullSparseDevice(pulled)
				if *hardware && err != nil && strings.Contains(err.Error(), "no peer access") {
					t.Skip(err)
				}
				require.NoError(t, err)
				cachetest.SameBits(t, wantPulled, tr.download(pulled, len(wantPulled)))
				require.NoError(t, got.PushSparseGradDevice(tr.upload(b.Keys, b.Gradients), cachetest.BatchSize))
			}
			cachetest.SameBits(t, want.End(), got.End())
		})
	}
}

func TestDevicePointersRefused(t *testing.T) {
	job, tr := cachetest.NewJob(t, gpu.Options{Backend: on(t, 0), Slots: []gpu.Slot{{Dim: 1}}}), newTrainer(t, 0)
	b := cachetest.One([]uint64{1, 77}, 1, 0, 0, 0, 1, 0, 0, 0)
	job.Begin(cachetest.One([]uint64{1}))
	for message, spoil := range map[string]func(*gpu.DeviceBatch){
		"key 77, at keys[0][1], is not in this pass": func(*gpu.DeviceBatch) {},
		"device 1, which the cache does not use":     func(b *gpu.DeviceBatch) { b.Device = 1 },
		"it has 0 slots":                             func(b *gpu.DeviceBatch) { b.Slots = nil },
		"a length of -1":                             func(b *gpu.DeviceBatch) { b.Slots[0].Len = -1 },
		"a length of 536870912":                      func(b *gpu.DeviceBatch) { b.Slots[0].Len = 1 << 29 },
		"null or misaligned":                         func(b *gpu.DeviceBatch) { b.Slots[0].Keys += 4 },
		"not all in memory that CUDA device 0":       func(b *gpu.DeviceBatch) { b.Slots[0].Values = 4096 },
	} {
		batch := tr.upload(b.Keys, b.Gradients)
		spoil(&batch)
		for _, err := range []error{job.PullSparseDevice(batch), job.PushSparseGradDevice(batch, 1)} {
			require.ErrorIs(t, err, gpu.ErrBadBatch)
			require.ErrorContains(t, err, message)
		}
	}
	require.Equal(t, []float32{0, 0, 0, 0}, job.Pull(cachetest.One([]uint64{1}, 0, 0, 0, 0))[0])
}

func TestDevicePointersNeedPeerAccess(t *testing.T) {
	needStandIn(t)
	job := cachetest.NewJob(t, gpu.Options{Backend: on(t, 0, 3)})
	job.Begin()
	require.ErrorContains(t, job.PullSparseDevice(gpu.DeviceBatch{Slots: []gpu.DeviceSlot{{}}}), "CUDA device 3 has no peer access")
}

func TestPooledMemoryIsRefusedBeforeAPeerTouchesIt(t *testing.T) {
	needStandIn(t)
	job := cachetest.NewJob(t, gpu.Options{Backend: on(t, 0, 1), Slots: []gpu.Slot{{Dim: 1}}})
	b := cachetest.One([]uint64{1, 77}, 1, 0, 0, 0, 1, 0, 0, 0)
	job.Begin(b)
	tr := newTrainer(t, 0)
	pooled := tr.upload(b.Keys, b.Gradients)
	callStandIn(t, "standin_pool", uintptr(pooled.Slots[0].Keys))
	for _, err := range []error{job.PullSparseDevice(pooled), job.PushSparseGradDevice(pooled, 1)} {
		require.ErrorIs(t, err, gpu.ErrBadBatch)
		require.ErrorContains(t, err, "CUDA device 1 has no access to Slots[0]")
	}
	require.NoError(t, job.PushSparseGradDevice(tr.upload(b.Keys, b.Gradients), 1))
}

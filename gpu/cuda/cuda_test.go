package cuda_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

func openError(t *testing.T, backend cuda.Backend) error {
	_, err := gpu.New(gpu.Local(cachetest.NewTable(t)), gpu.Options{Backend: backend})
	return err
}

func TestNoDriver(t *testing.T) {
	err := openError(t, cuda.Backend{Library: filepath.Join(t.TempDir(), "libcuda.so.1")})
	require.ErrorContains(t, err, "CUDA needs an NVIDIA GPU and its driver")
	require.ErrorContains(t, err, "libcuda.so.1")
}

// Reaching cuInit shows that NVIDIA's library has every name the binding uses.
func TestNVIDIAStub(t *testing.T) {
	err := openError(t, cuda.Backend{Library: toolkitFile(t, "lib/stubs/libcuda.so")})
	require.ErrorContains(t, err, "CUDA needs an NVIDIA GPU and its driver: cuInit")
	require.ErrorContains(t, err, "CUDA error 34")
}

func TestDeviceMissing(t *testing.T) {
	require.ErrorContains(t, openError(t, on(t, 0, 99)), "there is no CUDA device 99")
}

func TestDeviceBackend(t *testing.T) {
	for _, devices := range [][]int{{0}, several(t, 4)} {
		t.Run(fmt.Sprint(len(devices), " shards"), func(t *testing.T) { cachetest.TestBackend(t, on(t, devices...)) })
	}
}

// These batches outgrow a grid, the transfer buffer and, on a GPU, its caches.
func TestLargeBatches(t *testing.T) {
	perSlot := 40_000
	if *hardware {
		perSlot = 400_000
	}
	cachetest.MatchReference(t, on(t), perSlot)
}

func TestDeviceResume(t *testing.T) {
	cachetest.TestResume(t, memfs.NewDisk(), on(t, 0), gpu.Host{}, on(t, several(t, 3)...), on(t, 0, 0), gpu.Host{})
}

func countingKeys(count int) []uint64 {
	keys := make([]uint64, count)
	for i := range keys {
		keys[i] = uint64(1 + i)
	}
	return keys
}

func TestDeviceMemoryLimit(t *testing.T) {
	backend := on(t, 0)
	backend.MemoryLimit = 1 << 10
	job := cachetest.NewJob(t, gpu.Options{Backend: backend})
	require.NoError(t, job.QueuePass(t.Context(), countingKeys(100)))
	require.ErrorContains(t, job.BeginPass(t.Context()), "100 keys needs 10 KiB (10416 bytes) on CUDA device 0, which has 1.0 KiB")
}

// The stand-in's devices have 64 MiB, and these rows take 64 KiB.
func TestDeviceOutOfMemory(t *testing.T) {
	needStandIn(t)
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1 << 14}, ps.Place{})
	require.NoError(t, err)
	job := cachetest.Attach(t, table, gpu.Local(table), gpu.Options{Backend: on(t, 0, 0), Slots: []gpu.Slot{{Dim: 1}}})

	require.NoError(t, job.QueuePass(t.Context(), countingKeys(1500)))
	err = job.BeginPass(t.Context())
	require.ErrorIs(t, err, gpu.ErrTooLarge)
	require.Regexp(t, `a pass of 1500 keys, 7\d\d of them here, needs 4\d MiB .* on CUDA device 0, which has 1\d MiB available`, err)

	batch := func(keys int) cachetest.Batch {
		return cachetest.One(slices.Repeat([]uint64{1}, keys), slices.Repeat([]float32{1, 0, 0, 0}, keys)...)
	}
	job.Begin(batch(1))
	job.Train(batch(1))
	err = job.PushSparseGrad(batch(1000).Keys, batch(1000).Gradients, 1)
	require.ErrorIs(t, err, gpu.ErrTooLarge)
	require.ErrorContains(t, err, "a batch of 1000 keys needs 141 MiB")
	job.Train(batch(2))
	job.End()
	require.EqualValues(t, 3, job.Row(1)[rowrule.Show])
}

func TestDeviceFailureLosesNoTraining(t *testing.T) {
	needStandIn(t)
	batches := cachetest.Batches(1, cachetest.Options(nil).Slots, 2, 100)
	want := cachetest.NewJob(t, cachetest.Options(cachetest.Reference))
	want.Begin(batches...)
	want.Train(batches[0])
	trained := want.End()

	for launch := range uintptr(3) {
		job := cachetest.NewJob(t, cachetest.Options(on(t, 0)))
		job.Begin(batches...)
		job.Train(batches[0])
		callStandIn(t, "standin_fail_launch", 1+launch)
		push := func() error { return job.PushSparseGrad(batches[1].Keys, batches[1].Gradients, 1) }
		require.ErrorContains(t, push(), "CUDA device 0: cuLaunchKernel")
		require.ErrorContains(t, push(), "cannot train after an earlier failure")
		cachetest.SameBits(t, trained, job.End())
		require.NoError(t, job.Close())
	}
}

package cuda_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
)

func TestLockStepMatchesOneCache(t *testing.T) {
	cachetest.TestLockStep(t, on(t, 0), on(t, several(t, 3)...), on(t, 0), gpu.Host{})
}

func TestLockStepSurvivesKills(t *testing.T) {
	backend, flag := on(t, 0), "-hardware"
	if !*hardware {
		flag = "-standin=" + *standIn
	}
	cachetest.TestKills(t, backend, flag)
}

func TestLockStepWithDevicePointers(t *testing.T) {
	options := cachetest.Options(on(t, 0))
	batches := cachetest.Batches(2, options.Slots, 3, 500)
	want, got := cachetest.NewJob(t, cachetest.Options(cachetest.Reference)), cachetest.NewGroup(t, options, options)
	want.Begin(batches...)
	got.Begin(batches...)
	for _, b := range batches {
		tr, wantPulled := newTrainer(t, 0), cachetest.Batch{Keys: b.Keys, Gradients: want.Pull(b)}
		want.Train(b)
		var pulled, pushed [2]gpu.DeviceBatch
		for worker := range 2 {
			share := b.Share(worker, 2)
			pulled[worker], pushed[worker] = tr.upload(share.Keys, share.Blank()), tr.upload(share.Keys, share.Gradients)
		}
		got.Do(func(worker int, job *cachetest.Job) error { return job.PullSparseDevice(pulled[worker]) })
		for worker := range 2 {
			values := slices.Concat(wantPulled.Share(worker, 2).Gradients...)
			cachetest.SameBits(t, values, tr.download(pulled[worker], len(values)))
		}
		got.Do(func(worker int, job *cachetest.Job) error {
			return job.PushSparseGradDevice(pushed[worker], cachetest.BatchSize)
		})
	}
	cachetest.SameBits(t, want.End(), got.End())
}

func TestLockStepStopsWhenADeviceFails(t *testing.T) {
	needStandIn(t)
	group := cachetest.NewGroup(t, cachetest.Options(gpu.Host{}), cachetest.Options(on(t, 0)))
	b := cachetest.Batches(1, cachetest.Options(nil).Slots, 1, 100)[0]
	group.Begin(b)
	group.Train(b)
	callStandIn(t, "standin_fail_launch", 2)
	errs := group.Try(func(worker int, job *cachetest.Job) error {
		share := b.Share(worker, 2)
		return job.PushSparseGrad(share.Keys, share.Gradients, 1)
	})
	require.ErrorContains(t, errs[1], "could not apply a push that the others have")
	_, err := group.Jobs[1].Capture(t.Context(), checkpoint.CaptureRequest{})
	require.ErrorContains(t, err, "may no longer hold the same step")
}

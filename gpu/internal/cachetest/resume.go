package cachetest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/trainstatus"
)

// OpenSaver returns a saver that is closed when the test ends.
func OpenSaver(t *testing.T, fsys fs.FS, options checkpoint.Options) *checkpoint.Saver {
	saver, err := checkpoint.Open(t.Context(), fsys, options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = saver.Close() })
	return saver
}

// Save checkpoints the job.
func (j *Job) Save(saver *checkpoint.Saver) checkpoint.Info {
	j.t.Helper()
	info, err := saver.SaveCheckpoint(j.t.Context(), trainstatus.Status{}, j.Parts()...)
	require.NoError(j.t, err)
	return info
}

// Load restores the job from the newest checkpoint.
func (j *Job) Load(saver *checkpoint.Saver) {
	j.t.Helper()
	_, err := saver.LoadCheckpoint(j.t.Context(), j.Parts()...)
	require.NoError(j.t, err)
}

// TestResume saves in mid-pass, in full and then as deltas, and hands the pass
// to each back end in turn. The result must be that of an unbroken run.
func TestResume(t *testing.T, fsys fs.FS, backends ...gpu.Backend) {
	const batchesPerTurn = 3
	batches := Batches(5, Options(nil).Slots, 1+batchesPerTurn*len(backends), 300)
	want := NewJob(t, Options(Reference))
	want.Begin(batches...)

	saver := OpenSaver(t, fsys, checkpoint.Options{Deltas: true})
	var job *Job
	for turn, backend := range backends {
		job = NewJob(t, Options(backend))
		if turn == 0 {
			job.Begin(batches...)
		} else {
			job.Load(saver)
		}
		require.True(t, job.InPass())
		for _, b := range batches[turn*batchesPerTurn:][:batchesPerTurn] {
			SameBits(t, want.Train(b), job.Train(b))
			job.Save(saver)
		}
	}
	// Roll back over an open pass, too.
	job.Train(batches[len(batches)-1])
	job.Load(saver)
	SameBits(t, want.End(), job.End())
}

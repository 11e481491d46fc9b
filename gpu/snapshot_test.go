package gpu_test

import (
	"bytes"
	"context"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestResumeInMidPass(t *testing.T) {
	cachetest.TestResume(t, fs.Local(t.TempDir()), gpu.Host{Threads: 3}, gpu.Host{}, gpu.Host{Threads: 1})
}

func TestLoadBetweenPassesDropsThePassAndTheQueue(t *testing.T) {
	job, saver := cachetest.NewJob(t, narrow), cachetest.OpenSaver(t, memfs.NewDisk(), checkpoint.Options{})
	job.Save(saver)
	job.Begin(touch(1))
	require.NoError(t, job.QueuePass(t.Context(), []uint64{2}))

	job.Load(saver)
	require.False(t, job.InPass())
	require.ErrorContains(t, job.BeginPass(t.Context()), "no pass is queued")
}

func capture(t *testing.T, job *cachetest.Job, req checkpoint.CaptureRequest) *checkpoint.Snapshot {
	snapshot, err := job.Capture(t.Context(), req)
	require.NoError(t, err)
	return snapshot
}

func contents(t *testing.T, snapshot *checkpoint.Snapshot) map[string][]byte {
	files := map[string][]byte{}
	for _, file := range snapshot.Files {
		var data bytes.Buffer
		require.NoError(t, file.Write(t.Context(), &data))
		require.EqualValues(t, data.Len(), file.SizeHint)
		files[file.Name] = data.Bytes()
	}
	return files
}

func TestSnapshotIsFixedAtCapture(t *testing.T) {
	job := cachetest.NewJob(t, narrow)
	job.Begin(touch(1), touch(2))
	job.Train(touch(1))
	snapshot := capture(t, job, checkpoint.CaptureRequest{Async: true})
	want := contents(t, snapshot)

	job.Train(touch(1), touch(2))
	job.End()
	job.Begin(touch(3), touch(1))
	require.Equal(t, want, contents(t, snapshot))
}

func TestDeltaHoldsOnlyTrainedRows(t *testing.T) {
	job := cachetest.NewJob(t, narrow)
	deltaFor := func(writer string) *checkpoint.Snapshot {
		return capture(t, job, checkpoint.CaptureRequest{Delta: true, Writer: writer})
	}
	job.Begin(touch(1), touch(2), touch(3))
	require.False(t, deltaFor("a").Delta)
	job.Train(touch(2))
	delta := deltaFor("a")
	require.True(t, delta.Delta)
	require.False(t, deltaFor("b").Delta, "another saver has no base")
	job.End()
	require.Equal(t, map[string][]byte{
		"changed": mem.Bytes([]uint64{1}),
		"trained": mem.Bytes(job.Row(2)),
	}, contents(t, delta))

	job.Begin(touch(1))
	require.False(t, deltaFor("b").Delta, "a new pass has no base")
}

// A tampered cache saves an edited snapshot.
type tampered struct {
	*gpu.Cache
	edit func(*checkpoint.Snapshot)
}

func (c tampered) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := c.Cache.Capture(ctx, req)
	if err == nil {
		c.edit(snapshot)
	}
	return snapshot, err
}

func replaceFile(name string, data []byte) func(*checkpoint.Snapshot) {
	return func(s *checkpoint.Snapshot) {
		i := slices.IndexFunc(s.Files, func(file checkpoint.File) bool { return file.Name == name })
		s.Files[i] = checkpoint.File{Name: name, Write: func(_ context.Context, w io.Writer) error {
			_, err := w.Write(data)
			return err
		}}
	}
}

func replaceMeta(old, replacement string) func(*checkpoint.Snapshot) {
	return func(s *checkpoint.Snapshot) { s.Meta = bytes.Replace(s.Meta, []byte(old), []byte(replacement), 1) }
}

func TestRefusedLoadChangesNothing(t *testing.T) {
	for message, edit := range map[string]func(*checkpoint.Snapshot){
		`it holds "tensors"`:             func(s *checkpoint.Snapshot) { s.Kind = "tensors" },
		"format other than version 1":    replaceMeta(`"version":1`, `"version":3`),
		"embeddings hold 4 values":       replaceMeta(`"dim":8`, `"dim":4`),
		"by 2 workers":                   replaceMeta(`"workers":1`, `"workers":2`),
		`"changed" of the pass`:          func(s *checkpoint.Snapshot) { s.Files = s.Files[1:] },
		`"keys" of the pass`:             replaceFile("keys", make([]byte, 9)),
		"disagree on the number of rows": replaceFile("fetched", make([]byte, 4)),
		"repeated key":                   replaceFile("keys", mem.Bytes([]uint64{1, 1})),
		"row 2 is not among the 2":       replaceFile("changed", mem.Bytes([]uint64{2})),
	} {
		job, saver := cachetest.NewJob(t, narrow), cachetest.OpenSaver(t, memfs.NewDisk(), checkpoint.Options{})
		job.Begin(touch(1), touch(2))
		job.Train(touch(1))
		_, err := saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "cache", State: tampered{job.Cache, edit}})
		require.NoError(t, err)
		job.Train(touch(1))

		_, err = saver.LoadCheckpoint(t.Context(), job.Parts()[0])
		require.ErrorIs(t, err, checkpoint.ErrIncompatible)
		require.ErrorContains(t, err, message)
		job.End()
		require.EqualValues(t, 2, job.Row(1)[rowrule.Show])
	}
}

func TestEachWorkerLoadsItsOwnPass(t *testing.T) {
	worker := func(number int) *cachetest.Job {
		options := narrow
		options.Worker, options.Workers = number, 2
		return cachetest.NewJob(t, options)
	}
	// Each worker saves alone, and the shares are then offered together, as if
	// from ranks that have since shifted.
	source := &checkpoint.Source{Rank: 3, WorldSize: 5}
	for number := range 2 {
		job, disk, b := worker(number), memfs.NewDisk(), touch(uint64(10+number))
		job.Begin(b)
		job.Train(b)
		info := job.Save(cachetest.OpenSaver(t, disk, checkpoint.Options{}))
		stored, err := checkpoint.Store{FS: disk}.Inspect(t.Context(), info.Number)
		require.NoError(t, err)
		part := stored.Source("cache")
		part.Shares[0].Rank = 2 + number
		source.Shares = append(source.Shares, part.Shares[0])
	}
	for number := range 2 {
		job := worker(number)
		staged, err := job.Restore(t.Context(), source)
		require.NoError(t, err)
		staged.Discard()
		require.False(t, job.InPass())

		staged, err = job.Restore(t.Context(), source)
		require.NoError(t, err)
		staged.Apply()
		job.End()
		require.EqualValues(t, 1, job.Table.Stats().Rows)
		require.EqualValues(t, 1, job.Row(uint64(10 + number))[rowrule.Show])
	}

	source.Shares[1].Meta = source.Shares[0].Meta
	_, err := worker(0).Restore(t.Context(), source)
	require.ErrorContains(t, err, "ranks 2 and 3 both saved as worker 0")
}

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// forgetHealth makes a manifest as earlier releases wrote it.
func forgetHealth(t *testing.T, fsys fs.FS, number int64) {
	name := fmt.Sprintf("ckpt-%08d/manifest.json", number)
	data, err := fs.ReadFile(t.Context(), fsys, name)
	require.NoError(t, err)
	_, rest, _ := bytes.Cut(data, []byte(","))
	rest = bytes.Replace(rest, []byte(`"health"`), []byte(`"unknown"`), 1)
	rest = bytes.Replace(rest, []byte(`"version": 3`), []byte(`"version": 1`), 1)
	data = fmt.Appendf(nil, "{\n  \"checksum\": \"%x\",%s", xxh3.Hash128(rest).Bytes(), rest)
	require.NoError(t, errors.Join(fsys.Remove(t.Context(), name), fs.WriteFile(t.Context(), fsys, name, data)))
}

// overflowed stores 7 as infinity. A table now refuses a push that would overflow, and an earlier release's did not.
type overflowed struct{ *ps.SparseTable }

func (o overflowed) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := o.SparseTable.Capture(ctx, req)
	if err != nil {
		return nil, err
	}
	bytesOf := func(value float32) []byte { return tensor.Of([]float32{value}, 1).Bytes() }
	for i, file := range snapshot.Files {
		snapshot.Files[i].Write = func(ctx context.Context, w io.Writer) error {
			var rows bytes.Buffer
			err := file.Write(ctx, &rows)
			_, writeErr := w.Write(bytes.ReplaceAll(rows.Bytes(), bytesOf(7), bytesOf(float32(math.Inf(1)))))
			return errors.Join(err, writeErr)
		}
	}
	return snapshot, nil
}

func TestVerifyFindsInOldCheckpointsWhatASaveFinds(t *testing.T) {
	ctx, store := t.Context(), checkpoint.Store{FS: memfs.NewDisk()}
	saver, err := checkpoint.Open(ctx, store.FS, checkpoint.Options{Deltas: true, Compress: true})
	require.NoError(t, err)
	weights, scope := []float32{1, 2}, new(tensor.Scope)
	sparse, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1, Mode: ps.Geo, Trainers: 1}, ps.Place{Servers: 1})
	require.NoError(t, errors.Join(err, scope.Add("w", tensor.Of(weights, 2))))
	dense := tableformat.Converted(func(context.Context) (*checkpoint.Snapshot, error) {
		return tableformat.DenseSnapshotOf(tableformat.Place{Servers: 1}, ps.DenseConfig{Size: 2}.WithDefaults(), tableformat.FreshScalars(), weights)
	})
	var saved []health.Report
	// The second push overflows, and the third save changes no row.
	for step := int64(1); step <= 3; step++ {
		if step < 3 {
			require.NoError(t, sparse.Push(0, []uint64{math.MaxUint64}, []float32{3.5}))
		}
		info, err := saver.SaveCheckpoint(ctx, trainstatus.Status{Step: step},
			checkpoint.Part{Name: "model", State: scope}, checkpoint.Part{Name: "sparse", State: overflowed{sparse}}, checkpoint.Part{Name: "dense", State: dense})
		require.NoError(t, err)
		forgetHealth(t, store.FS, info.Number)
		saved, weights[0] = append(saved, info.Health), float32(math.NaN())
	}
	require.Empty(t, saved[0].Findings)
	require.Len(t, saved[2].Findings, 3)

	resumedStep := func() int64 {
		info, err := store.Load(ctx, checkpoint.Newest, checkpoint.Part{Name: "model", State: scope})
		require.NoError(t, err)
		return info.Status.Step
	}
	require.EqualValues(t, 3, resumedStep())
	code, out := runOn(ctx, store.FS, "verify root --json")
	require.Equal(t, exitDiverged, code)
	var records []verifyRecord
	require.NoError(t, json.Unmarshal([]byte(out), &records))
	for i, report := range saved {
		require.Equal(t, report.String(), records[i].Unhealthy)
	}
	require.EqualValues(t, 1, resumedStep())

	duplicate := checkpoint.Store{FS: memfs.NewBucket()}
	_, err = store.CopyTo(ctx, duplicate.FS)
	require.NoError(t, err)
	verdicts, err := duplicate.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
	require.NoError(t, err)
	require.Contains(t, verdicts[0].Reasons, "way back")
}

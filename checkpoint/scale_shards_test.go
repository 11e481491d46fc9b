package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"path"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A 70B model with Adam has so many tensors, in about this many shapes.
const modelTensors, modelShapes = 2169, 7

var modelNames = func() (names []string) {
	for i := range modelTensors {
		names = append(names, fmt.Sprintf("optimizer.state.model.layers.%d.self_attn.proj%d.weight.exp_avg", i/27, i%27))
	}
	return names
}()

// cutRows returns a rank's shards of the model, whose i-th tensor has that many rows.
func cutRows(rank, ranks int, rows, columns int64, memory func(i int, firstRow, size int64) []byte) (*tensor.Scope, error) {
	scope := new(tensor.Scope)
	first, end := rows*int64(rank)/int64(ranks), rows*int64(rank+1)/int64(ranks)
	for i, name := range modelNames {
		width := columns + int64(i%modelShapes)
		shard, err := tensor.FromBytes(tensor.U8, memory(i, first, (end-first)*width), end-first, width)
		if err == nil {
			err = scope.AddShard(name, shard, tensor.Shard{Whole: []int64{rows, width}, Offset: []int64{first, 0}})
		}
		if err != nil {
			return nil, err
		}
	}
	return scope, nil
}

// tinyShard gives each element a value that follows from its place in the whole.
func tinyShard(i int, firstRow, size int64) []byte {
	data := make([]byte, size)
	for j := range data {
		data[j] = byte((int64(i) + firstRow*int64(1+i%modelShapes) + int64(j)) % 251)
	}
	return data
}

func saveAndReshard(t *testing.T, savers, loaders int) (save, load cost) {
	const rows = 3072
	synctest.Test(t, func(t *testing.T) {
		bucket := newDistantBucket(false)
		j := newTinyJob(t, bucket, savers)
		j.open(nil)
		save = j.onAllRanks(func(rank int) error {
			scope, err := cutRows(rank, savers, rows, 1, tinyShard)
			if err == nil {
				_, err = j.savers[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: scope})
			}
			return err
		})
		require.Equal(t, 2, versionOf(t, bucket, 1))

		j = newTinyJob(t, bucket, loaders)
		load = j.open(func(rank int) error {
			scope, err := cutRows(rank, loaders, rows, 1, func(_ int, _, size int64) []byte { return make([]byte, size) })
			if err == nil {
				_, err = j.savers[rank].LoadCheckpoint(t.Context(), checkpoint.Part{Name: "model", State: scope})
			}
			for i := 0; i < modelTensors && err == nil; i++ {
				got := scope.Get(modelNames[i]).Bytes()
				if string(got) != string(tinyShard(i, rows*int64(rank)/int64(loaders), int64(len(got)))) {
					err = fmt.Errorf("rank %d has wrong values in %s", rank, modelNames[i])
				}
			}
			return err
		})
	})
	return save, load
}

func TestManyShardsSaveAndLoadOnOtherRanks(t *testing.T) { saveAndReshard(t, 12, 9) }

func TestScaleOfShards(t *testing.T) {
	if !*measureScale {
		t.Skip("needs -scale")
	}
	save, load := saveAndReshard(t, 1024, 768)
	t.Logf("save on 1,024 ranks: %v; open and load on 768: %v", save, load)
}

// The large model takes 16 TiB. Its memory is never touched, and so costs nothing.
const largeRanks, largeRows, largeColumns = 4096, 4096 * 120, 16500

func largeShards(rank, ranks int) (*tensor.Scope, error) {
	return cutRows(rank, ranks, largeRows, largeColumns, func(_ int, _, size int64) []byte { return untouched[:size] })
}

var untouched = make([]byte, 4<<20)

// describeWithoutData returns the share that a rank would commit, and writes its detail file.
func describeWithoutData(ctx context.Context, to fs.FS, rank int) (format.Share, error) {
	scope, err := largeShards(rank, largeRanks)
	if err != nil {
		return format.Share{}, err
	}
	snapshot, err := scope.Capture(ctx, checkpoint.CaptureRequest{Rank: rank, WorldSize: largeRanks})
	if err != nil {
		return format.Share{}, err
	}
	share := format.Share{Part: "model", Rank: rank, Kind: snapshot.Kind, Meta: snapshot.Meta}
	for _, file := range snapshot.Files {
		record := chunk.Writer{}.Plan(file.Name, format.StoredPath(share.Part, rank, largeRanks, file.Name), file.SizeHint)
		record.Digest = format.Digest{Size: file.SizeHint, Checksums: make([]byte, (file.SizeHint+record.ChunkSize-1)/record.ChunkSize*16)}
		share.Files = append(share.Files, record)
	}
	detail, err := format.Detail{Files: share.Files, Value: snapshot.Detail}.Encode()
	sum := format.ChecksumOf(detail)
	share.Detail = format.PlanDetail(&share, largeRanks)
	share.Detail.Digest = format.Digest{Size: int64(len(detail)), Checksums: sum[:]}
	if rank > 3 { // the load must not need these
		return share, err
	}
	return share, errors.Join(err, fs.WriteFile(ctx, to, path.Join(format.CheckpointDir(1), share.Detail.Path), detail))
}

// BenchmarkLargeManifest opens a checkpoint of 4,096 ranks and 16 TiB, and plans the load
// of one of 3,072 ranks.
func BenchmarkLargeManifest(b *testing.B) {
	ctx, bucket := b.Context(), memfs.NewBucket()
	m := &format.Manifest{Number: 1, UUID: uuid.NewString(), WorldSize: largeRanks, Shares: make([]format.Share, largeRanks)}
	require.NoError(b, parallel.Each(ctx, runtime.NumCPU(), largeRanks, func(ctx context.Context, rank int) (err error) {
		m.Shares[rank], err = describeWithoutData(ctx, bucket, rank)
		return err
	}))
	m.SetVersion()
	encoded, err := m.Abridge(false).Encode()
	require.NoError(b, err)
	require.NoError(b, fs.WriteFile(ctx, bucket, format.ManifestPath(1), encoded))
	scope, err := largeShards(1, 3072)
	require.NoError(b, err)
	scope.InPlace = true // so that Restore only plans

	var opening, planning time.Duration
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for b.Loop() {
		start := time.Now()
		c, err := checkpoint.Store{FS: bucket}.Inspect(ctx, 1)
		require.NoError(b, err)
		require.GreaterOrEqual(b, c.Info.Bytes, int64(16<<40))
		opened := time.Now()
		_, err = scope.Restore(ctx, c.Source("model"))
		require.NoError(b, err)
		opening, planning = opening+opened.Sub(start), planning+time.Since(opened)
	}
	runtime.ReadMemStats(&after)
	b.ReportMetric(float64(len(encoded))/(1<<20), "manifest-MiB")
	b.ReportMetric(opening.Seconds()/float64(b.N), "open-s")
	b.ReportMetric(planning.Seconds()/float64(b.N), "plan-s")
	b.ReportMetric(float64(after.TotalAlloc-before.TotalAlloc)/float64(b.N)/(1<<20), "allocated-MiB")
}

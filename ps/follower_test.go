package ps_test

import (
	"context"
	"errors"
	"fmt"
	iofs "io/fs"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

var followedConfig = ps.SparseConfig{Dim: 2, DeleteAfterUnseenDays: new(1), Embedding: ps.Rule{Kind: ps.AdamRule}}

// A followedJob saves a sparse and a dense table. It refuses its followers any write.
type followedJob struct {
	*root
	t      *testing.T
	sparse *ps.SparseTable
	dense  *ps.DenseTable
	step   int64
	// opened has the data files that followers have read, and isDown cuts them off.
	opened sync.Map
	isDown atomic.Bool
}

func newFollowedJob(t *testing.T) *followedJob {
	r := openRoot(t, memfs.NewBucket(), checkpoint.Options{Deltas: true})
	return &followedJob{root: r, t: t, sparse: newSparse(t, followedConfig), dense: newDense(t, ps.DenseConfig{Size: 5, Optimizer: ps.Adam})}
}

func (j *followedJob) parts() []checkpoint.Part {
	return []checkpoint.Part{{Name: "users", State: j.sparse}, {Name: "layer", State: j.dense}}
}

// train takes a step, in which every dense weight becomes the step's number, and saves.
func (j *followedJob) train(keys ...uint64) {
	j.step++
	servers{j.sparse}.train(j.t, int(j.step), keys...)
	require.NoError(j.t, j.dense.Set(repeat(5, float32(j.step))))
	_, err := j.saver.SaveCheckpoint(ctx, trainstatus.Status{Step: j.step}, j.parts()...)
	require.NoError(j.t, err)
}

func (j *followedJob) follow(options ps.FollowerOptions) *ps.Follower {
	f, err := ps.Follow(ctx, fstest.Intercept(j.fs, func(_ context.Context, call fstest.Call) error {
		assert.Contains(j.t, []string{"Open", "Stat", "List"}, call.Op, "a follower writes")
		if j.isDown.Load() {
			return errors.New("the store is down")
		}
		if call.Op == "Open" && strings.Contains(call.Name, "/users/") {
			j.opened.Store(call.Name, true)
		}
		return nil
	}), options)
	require.NoError(j.t, err)
	j.t.Cleanup(f.Close)
	return f
}

func (j *followedJob) takeOpened() (names []string) {
	for name := range j.opened.Range {
		names = append(names, name.(string))
	}
	j.opened.Clear()
	return names
}

// requireFollowed gives the replicas time, and compares them with the job's tables.
func (j *followedJob) requireFollowed(step int64, replicas ...*ps.Follower) {
	j.t.Helper()
	time.Sleep(time.Second)
	var rows int64
	var dense []float32
	for i, f := range replicas {
		keys := slices.DeleteFunc(firstKeys(300), func(key uint64) bool { return ps.ServerOf(key, len(replicas)) != i })
		require.NoError(j.t, f.Read(func(v *ps.Version) error {
			require.Equal(j.t, step, v.Info.Status.Step)
			values, share := make([]float32, len(keys)*j.sparse.Layout().PullWidth), make([]float32, v.Stats()["layer"].Rows)
			err := errors.Join(v.PullSparse("users", keys, values), v.PullDense("layer", share))
			require.Equal(j.t, pull(j.t, j.sparse, keys...), values)
			rows, dense = rows+v.Stats()["users"].Rows, append(dense, share...)
			return err
		}))
	}
	require.Equal(j.t, j.sparse.Stats().Rows, rows)
	require.Equal(j.t, weights(j.t, j.dense), dense)
}

func TestFollowersTrackDeltasDeletionsAndRollbacks(t *testing.T) {
	withDisk := map[string]ps.SparseConfig{"users": onDisk(t, ps.SparseConfig{})}
	for _, c := range []struct {
		count int
		disks map[string]ps.SparseConfig
	}{{1, nil}, {3, nil}, {1, withDisk}, {3, withDisk}} {
		synctest.Test(t, func(t *testing.T) {
			j := newFollowedJob(t)
			j.train(firstKeys(200)...)
			replicas := series(c.count, func(i int) *ps.Follower {
				return j.follow(ps.FollowerOptions{Place: ps.Place{Server: i, Servers: c.count}, Disks: c.disks})
			})
			j.requireFollowed(1, replicas...)

			j.takeOpened()
			j.train(1, 2, 250)
			j.train(2, 3)
			j.requireFollowed(3, replicas...)
			require.ElementsMatch(t, []string{"ckpt-00000002/users/rows-00", "ckpt-00000003/users/rows-00"}, j.takeOpened())

			j.sparse.Age(2)
			servers{j.sparse}.train(t, 0, 5, 6)
			require.Positive(t, j.sparse.Shrink())
			j.train(7, 260)
			j.requireFollowed(4, replicas...)

			_, err := j.saver.Rollback(ctx, 2, j.parts()...)
			require.NoError(t, err)
			j.requireFollowed(2, replicas...)
			j.train(270)
			j.requireFollowed(5, replicas...)
		})
	}
}

func TestFollowerAnswersThroughTroubleAndReportsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newFollowedJob(t)
		time.AfterFunc(time.Minute, func() { j.train(1) })
		f := j.follow(ps.FollowerOptions{})
		j.requireFollowed(1, f)
		requireServing := func(step int64, problem string) {
			time.Sleep(time.Minute)
			lag, err := f.Lag()
			require.ErrorContains(t, err, problem)
			require.GreaterOrEqual(t, lag, time.Minute)
			require.NoError(t, f.Read(func(v *ps.Version) error {
				require.Equal(t, step, v.Info.Status.Step)
				return nil
			}))
		}

		j.isDown.Store(true)
		j.train(2)
		j.train(3)
		requireServing(1, "the store is down")
		require.NoError(t, j.fs.Remove(ctx, "ckpt-00000003/layer/state"))
		j.isDown.Store(false)
		requireServing(2, "ckpt-00000003/layer/state is missing")

		j.train(4)
		j.requireFollowed(4, f)
		lag, err := f.Lag()
		require.NoError(t, err)
		require.LessOrEqual(t, lag, time.Second)
	})
}

func servedStep(t *testing.T, f *ps.Follower) (step int64) {
	require.NoError(t, f.Read(func(v *ps.Version) error {
		step = v.Info.Status.Step
		return nil
	}))
	return step
}

func TestDamageTakesAFollowerBackOnlyAfterARollback(t *testing.T) {
	for _, rollsBack := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			j := newFollowedJob(t)
			j.train(1)
			j.sparse.Clear() // so that nothing builds on the first
			j.train(2)
			f := j.follow(ps.FollowerOptions{})

			want := int64(2)
			if rollsBack {
				_, err := j.saver.Rollback(ctx, 1, j.parts()...)
				require.NoError(t, err)
				want = 1
			} else {
				require.NoError(t, j.fs.Remove(ctx, "ckpt-00000002/manifest.json"))
			}
			j.sparse.Clear()
			j.train(3)
			newest, err := checkpoint.Store{FS: j.fs}.Describe(ctx, checkpoint.Newest)
			require.NoError(t, err)
			require.NoError(t, j.fs.Remove(ctx, fmt.Sprintf("ckpt-%08d/layer/state", newest.Number)))
			time.Sleep(time.Second)
			require.Equal(t, want, servedStep(t, f))
		})
	}
}

func TestFollowerTakesAVersionThatWasRepaired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newFollowedJob(t)
		j.train(1)
		j.train(2)
		var isMissing atomic.Bool
		isMissing.Store(true)
		f, err := ps.Follow(ctx, fstest.Intercept(j.fs, func(_ context.Context, call fstest.Call) error {
			if call.Name == "ckpt-00000002/layer/state" && isMissing.Load() {
				return iofs.ErrNotExist
			}
			return nil
		}), ps.FollowerOptions{})
		require.NoError(t, err)
		defer f.Close()
		require.EqualValues(t, 1, servedStep(t, f))

		isMissing.Store(false)
		time.Sleep(2 * time.Minute)
		j.requireFollowed(2, f)
	})
}

func TestFollowerReloadsATableThatWasConvertedTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		converted := newRoot(t)
		convert := func(key uint64) {
			table := newSparse(t, followedConfig)
			servers{table}.train(t, 1, key)
			snapshot, err := table.Capture(ctx, checkpoint.CaptureRequest{})
			require.NoError(t, err)
			snapshot.Meta = regexp.MustCompile(`"id":"[^"]+",`).ReplaceAll(snapshot.Meta, nil) // tools write no ID
			converted.save(t, partsOf(tableformat.Converted(func(context.Context) (*checkpoint.Snapshot, error) { return snapshot, nil })))
		}
		convert(1)
		f, err := ps.Follow(ctx, converted.fs, ps.FollowerOptions{})
		require.NoError(t, err)
		defer f.Close()
		convert(2)
		time.Sleep(time.Second)
		values := make([]float32, 10)
		require.NoError(t, f.Read(func(v *ps.Version) error { return v.PullSparse("0", []uint64{1, 2}, values) }))
		require.Zero(t, values[0])
		require.NotZero(t, values[5])
	})
}

func TestFollowerRefusesAnotherReplicasKeys(t *testing.T) {
	j := newFollowedJob(t)
	j.train(firstKeys(20)...)
	f := j.follow(ps.FollowerOptions{Place: ps.Place{Servers: 2}})
	require.Error(t, f.Read(func(v *ps.Version) error { return v.PullSparse("users", firstKeys(20), make([]float32, 100)) }))
}

func TestNoReadMixesTwoVersions(t *testing.T) {
	j := newFollowedJob(t)
	keys := firstKeys(2000)
	clickAll := func() { // so that every row's show is the step
		require.NoError(t, j.sparse.Push(0, keys, repeat(len(keys), 0, 1, 0, 0, 0, 0)))
		j.train()
	}
	clickAll()
	f := j.follow(ps.FollowerOptions{Interval: time.Millisecond})
	var seen atomic.Int64
	var reader sync.WaitGroup
	const steps = 20
	reader.Go(func() {
		values, dense := make([]float32, 5*len(keys)), make([]float32, 5)
		for seen.Load() < steps && !t.Failed() {
			assert.NoError(t, f.Read(func(v *ps.Version) error {
				err := errors.Join(v.PullSparse("users", keys, values), v.PullDense("layer", dense))
				for i := range keys {
					if step := float32(v.Info.Status.Step); values[5*i] != step || dense[0] != step {
						return fmt.Errorf("step %v has a row of step %v and weights of step %v", step, values[5*i], dense[0])
					}
				}
				seen.Store(v.Info.Status.Step)
				return err
			}))
		}
	})
	for j.step < steps {
		clickAll()
		require.Eventually(t, func() bool { return seen.Load() == j.step || t.Failed() }, time.Minute, time.Millisecond)
	}
	reader.Wait()
}

func TestFollowerHoldsNoOptimizerState(t *testing.T) {
	j := newFollowedJob(t)
	j.train(firstKeys(400_000)...)
	require.NoError(t, j.follow(ps.FollowerOptions{}).Read(func(v *ps.Version) error {
		require.Less(t, v.Stats()["users"].Bytes, j.sparse.Stats().Bytes*6/10)
		return nil
	}))
}

func TestFollowRefusesWhatItCannotServe(t *testing.T) {
	table := newSparse(t, exportConfig)
	exported(t, table, ps.BaseExport)
	apart := newRoot(t)
	require.True(t, openStored(t, apart.export(t, table, ps.DeltaExport, nil)).LacksBase)
	whole := newRoot(t)
	whole.save(t, partsOf(table))
	none := newRoot(t)
	none.save(t, partsOf(checkpoint.JSON(new(int))))
	for refusal, root := range map[string]fs.FS{"names no base": apart.fs, "no tables": none.fs} {
		_, err := ps.Follow(ctx, root, ps.FollowerOptions{})
		require.ErrorContains(t, err, refusal)
	}
	_, err := ps.Follow(ctx, whole.fs, ps.FollowerOptions{Tables: []string{"0", "items"}})
	require.ErrorContains(t, err, `table "items"`)
}

// BenchmarkFollower has a follower of 10 million rows take deltas of 1%, beside a reader.
func BenchmarkFollower(b *testing.B) {
	const rows, batch = 10_000_000, 4096
	table, r := newSparse(b, ps.SparseConfig{}), openRoot(b, fs.Local(b.TempDir()), checkpoint.Options{Deltas: true, MaxChain: 1000})
	rng := rand.New(rand.NewPCG(1, 2))
	randomKeys := func(n int) []uint64 { return series(n, func(int) uint64 { return rng.Uint64N(rows) }) }
	for keys := range slices.Chunk(firstKeys(rows), 100_000) {
		servers{table}.train(b, 0, keys...)
	}
	r.save(b, partsOf(table))
	f, err := ps.Follow(ctx, r.fs, ps.FollowerOptions{})
	require.NoError(b, err)
	defer f.Close()

	keys, values := randomKeys(100*batch), make([]float32, batch*table.Layout().PullWidth)
	pullUntil := func(isOver func(number int64) bool) (pulls int, took time.Duration) {
		start := time.Now()
		for number := int64(0); !isOver(number); pulls++ {
			require.NoError(b, f.Read(func(v *ps.Version) error {
				number = v.Info.Number
				return v.PullSparse("0", keys[pulls%100*batch:][:batch], values)
			}))
		}
		return pulls, time.Since(start)
	}
	var busyPulls, idlePulls int
	var busy, idle, slowest time.Duration
	for number := int64(2); b.Loop(); number++ {
		servers{table}.train(b, 1, randomKeys(rows/100)...)
		r.save(b, partsOf(table))
		pulls, took := pullUntil(func(seen int64) bool { return seen == number })
		busyPulls, busy, slowest = busyPulls+pulls, busy+took, max(slowest, took)
		end := time.Now().Add(time.Duration(rng.Int64N(int64(time.Second))))
		pulls, took = pullUntil(func(int64) bool { return time.Now().After(end) })
		idlePulls, idle = idlePulls+pulls, idle+took
	}
	b.ReportMetric(slowest.Seconds(), "slowest-s")
	b.ReportMetric(float64(busyPulls)/busy.Seconds()/(float64(idlePulls)/idle.Seconds()), "pull-rate/idle")
}

func TestFollowerServesNoDivergedVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newFollowedJob(t)
		j.train(1)
		poisoned := tableformat.Converted(func(context.Context) (*checkpoint.Snapshot, error) {
			return tableformat.DenseSnapshotOf(tableformat.Place{Servers: 1}, ps.DenseConfig{Size: 1}.WithDefaults(), tableformat.FreshScalars(), []float32{float32(math.NaN())})
		})
		_, err := j.saver.SaveCheckpoint(ctx, trainstatus.Status{Step: 2}, checkpoint.Part{Name: "layer", State: poisoned})
		require.NoError(t, err)
		require.EqualValues(t, 1, servedStep(t, j.follow(ps.FollowerOptions{})))
	})
}

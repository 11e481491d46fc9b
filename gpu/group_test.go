package gpu_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/gpu/mesh"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

func TestLockStepMatchesOneCache(t *testing.T) {
	cachetest.TestLockStep(t, gpu.Host{Threads: 3}, gpu.Host{Threads: 1})
}

func TestLockStepSurvivesKills(t *testing.T) { cachetest.TestKills(t, gpu.Host{}) }

func groupOf(t *testing.T, workers int, options gpu.Options) *cachetest.Group {
	return cachetest.NewGroup(t, slices.Repeat([]gpu.Options{options}, workers)...)
}

func requireAll(t *testing.T, errs []error, kind error, message string) {
	t.Helper()
	for worker, err := range errs {
		require.ErrorContains(t, err, message, "worker %d", worker)
		if kind != nil {
			require.ErrorIs(t, err, kind, "worker %d", worker)
		}
	}
}

func TestLockStepRefusesABadBatchOnAllWorkers(t *testing.T) {
	options := cachetest.Options(nil)
	good := cachetest.Batches(3, options.Slots, 1, 1500)[0]
	want, got := cachetest.NewJob(t, options), groupOf(t, 3, options)
	want.Begin(good)
	got.Begin(good)
	good.Keys[1][0] = good.Keys[1][slices.IndexFunc(good.Keys[1], func(key uint64) bool { return key != 0 })]
	joinedLimit := math.Ldexp(1, 31-int(math.Log2(float64(len(slices.Concat(good.Keys...)))))-1)
	for message, spoil := range map[string]func(*cachetest.Batch){
		"key 98, in the batch of worker 0, is not in this pass": func(b *cachetest.Batch) { b.Keys[1][0] = 98 },
		"at keys[1][0], has a show that is not positive":        func(b *cachetest.Batch) { b.Gradients[1][0] = 0 },
		"at keys[1][0], has a value that is not finite":         func(b *cachetest.Batch) { b.Gradients[1][4] = float32(math.NaN()) },
		"in the batch of worker 0, has a value that":            func(b *cachetest.Batch) { b.Gradients[1][1] = float32(joinedLimit) },
		"it has 3 slots": func(b *cachetest.Batch) { b.Keys = b.Keys[1:] },
	} {
		cachetest.SameBits(t, want.Train(good), got.Train(good))
		bad := []cachetest.Batch{good.Share(0, 3), good.Share(1, 3), good.Share(2, 3)}
		spoil(&bad[0])
		requireAll(t, got.Try(func(worker int, job *cachetest.Job) error {
			return job.PushSparseGrad(bad[worker].Keys, bad[worker].Gradients, cachetest.BatchSize)
		}), gpu.ErrBadBatch, message)
		if bad[0].Keys[1][0] == 98 {
			requireAll(t, got.Try(func(worker int, job *cachetest.Job) error {
				return job.PullSparse(bad[worker].Keys, bad[worker].Blank())
			}), gpu.ErrBadBatch, message)
		}
		require.NoError(t, want.PushSparseGrad(good.Keys, good.Gradients, cachetest.BatchSize))
		got.Push(good)
	}
	cachetest.SameBits(t, want.End(), got.End())
}

func keysUpTo(count int) cachetest.Batch {
	b := cachetest.One(nil)
	for key := range count {
		b.Keys[0], b.Gradients[0] = append(b.Keys[0], uint64(1+key)), append(b.Gradients[0], 1, 0, 0.25, 0)
	}
	return b
}

func TestLockStepHoldsAPassThatNoWorkerCould(t *testing.T) {
	options := narrow
	options.Backend = gpu.Host{MemoryLimit: 100_000} // 1,100 keys
	group := groupOf(t, 3, options)
	errs := group.Try(func(worker int, job *cachetest.Job) error {
		keys := slices.DeleteFunc(keysUpTo(6000).Keys[0], func(key uint64) bool { return ps.ServerOf(key, 3) != 2 })
		return errors.Join(job.QueuePass(t.Context(), keys), job.BeginPass(t.Context()))
	})
	requireAll(t, errs, gpu.ErrTooLarge, "needs")
	require.ErrorContains(t, errs[0], "worker 2: ")
	require.ErrorIs(t, errs[0], gpu.ErrWorkerFailed)
	require.False(t, group.Jobs[0].InPass())

	group.Begin(keysUpTo(3000))
	group.Train(keysUpTo(3000))
	group.End()
	require.EqualValues(t, 1, group.Jobs[0].Row(3000)[rowrule.Show])
}

// countingExchange adds up what its worker sends to the others.
type countingExchange struct {
	gpu.Exchange
	rounds, bytes int
}

func (c *countingExchange) AllToAll(ctx context.Context, messages [][]byte) ([][]byte, error) {
	self, _ := c.Place()
	c.rounds, c.bytes = c.rounds+1, c.bytes+len(slices.Concat(messages...))-len(messages[self])
	return c.Exchange.AllToAll(ctx, messages)
}

// attachGroup gives each worker the table and the exchange that wrap returns.
func attachGroup(t *testing.T, workers int, wrap func(worker int, table gpu.Table, exchange gpu.Exchange) (gpu.Table, gpu.Exchange)) (jobs []*cachetest.Job) {
	listeners, _ := cachetest.Listen(t, workers)
	table := cachetest.NewTable(t)
	for worker, m := range cachetest.Connect(t, listeners, mesh.Options{}) {
		access, exchange := wrap(worker, gpu.Local(table), m)
		jobs = append(jobs, cachetest.Attach(t, table, access, gpu.Options{Slots: narrow.Slots, Exchange: exchange}))
	}
	return jobs
}

func TestLockStepSendsEachKeyOnce(t *testing.T) {
	var sent [2]countingExchange
	group := cachetest.GroupOf(t, attachGroup(t, 2, func(worker int, table gpu.Table, exchange gpu.Exchange) (gpu.Table, gpu.Exchange) {
		sent[worker].Exchange = exchange
		return table, &sent[worker]
	}))
	once := keysUpTo(1000)
	group.Begin(once)
	sent[0].rounds, sent[0].bytes, sent[1].bytes = 0, 0, 0
	group.Do(func(worker int, job *cachetest.Job) error {
		b := cachetest.One(slices.Repeat(once.Keys[0], 5), slices.Repeat(once.Gradients[0], 5)...)
		return errors.Join(job.PullSparse(b.Keys, b.Blank()), job.PushSparseGrad(b.Keys, b.Gradients, 1))
	})
	const key, pulled, sums, width, headers = 8, 4 * 4, 4 * 8, 4, 300
	require.InDelta(t, 1000*(key+pulled+sums+width), sent[0].bytes+sent[1].bytes, headers)
	require.Equal(t, 3, sent[0].rounds)
}

// An unreachableTable fails its next fetch and its next write-back.
type unreachableTable struct {
	gpu.Table
	fetches, writes int
}

var errUnreachable = errors.New("the table is out of reach")

func (u *unreachableTable) Fetch(ctx context.Context, keys []uint64, rows []float32) error {
	u.fetches++
	if u.fetches == 1 {
		return errUnreachable
	}
	return u.Table.Fetch(ctx, keys, rows)
}

func (u *unreachableTable) WriteBack(ctx context.Context, keys []uint64, fetched, trained []float32) error {
	u.writes++
	if u.writes == 1 {
		return errUnreachable
	}
	return u.Table.WriteBack(ctx, keys, fetched, trained)
}

func TestLockStepRepeatsWhatFailedOnOneWorker(t *testing.T) {
	group := cachetest.GroupOf(t, attachGroup(t, 3, func(worker int, table gpu.Table, exchange gpu.Exchange) (gpu.Table, gpu.Exchange) {
		if worker == 1 {
			table = &unreachableTable{Table: table}
		}
		return table, exchange
	}))
	b, ctx, want := keysUpTo(100), t.Context(), cachetest.NewJob(t, narrow)
	want.Begin(b)
	group.Do(func(_ int, job *cachetest.Job) error { return job.QueuePass(ctx, b.Keys...) })
	begin := func(_ int, job *cachetest.Job) error { return job.BeginPass(ctx) }
	requireAll(t, group.Try(begin), nil, errUnreachable.Error())
	group.Do(begin)
	cachetest.SameBits(t, want.Train(b), group.Train(b))
	errs := group.Try(func(_ int, job *cachetest.Job) error { return job.EndPass(ctx) })
	require.ErrorIs(t, errs[1], errUnreachable)
	require.ErrorContains(t, errs[2], "worker 1: "+errUnreachable.Error())
	cachetest.SameBits(t, want.End(), group.End())
}

func TestLockStepDropsAPassFromAllQueuesOrNone(t *testing.T) {
	for small := range 2 { // one worker has no room while the other cannot reach the table
		listeners, _ := cachetest.Listen(t, 3)
		table := cachetest.NewTable(t)
		var jobs []*cachetest.Job
		for worker, m := range cachetest.Connect(t, listeners, mesh.Options{}) {
			access, options := gpu.Local(table), gpu.Options{Slots: narrow.Slots, Exchange: m}
			switch worker {
			case small:
				options.Backend = gpu.Host{MemoryLimit: 1000}
			case 1 - small:
				access = &unreachableTable{Table: access}
			}
			jobs = append(jobs, cachetest.Attach(t, table, access, options))
		}
		errs := cachetest.GroupOf(t, jobs).Try(func(_ int, job *cachetest.Job) error {
			return errors.Join(job.QueuePass(t.Context(), keysUpTo(300).Keys...), job.BeginPass(t.Context()))
		})
		for worker, job := range jobs {
			require.Zero(t, job.Queued(), "worker %d", worker)
		}
		requireAll(t, errs, gpu.ErrTooLarge, "needs")
		require.ErrorIs(t, errs[1-small], errUnreachable)
	}
}

func TestLockStepRefusesWorkersThatDiffer(t *testing.T) {
	other := narrow
	other.Settings = map[string]float32{"learning_rate": 1}
	requireAll(t, cachetest.NewGroup(t, narrow, other).Try(func(_ int, job *cachetest.Job) error {
		return errors.Join(job.QueuePass(t.Context()), job.BeginPass(t.Context()))
	}), nil, "has other slots, settings")

	group, b := groupOf(t, 2, narrow), keysUpTo(10)
	group.Begin(b)
	group.Train(b)
	requireAll(t, group.Try(func(worker int, job *cachetest.Job) error {
		if worker == 0 {
			return job.EndPass(t.Context())
		}
		return job.PullSparse(b.Keys, b.Blank())
	}), nil, "all must make the same calls")
}

func TestLockStepNeitherSavesNorWritesBackAfterALoss(t *testing.T) {
	group, b := groupOf(t, 3, narrow), keysUpTo(10)
	group.Begin(b)
	group.Train(b)
	group.Meshes[2].Close()
	for _, job := range group.Jobs[:2] {
		require.ErrorIs(t, job.EndPass(t.Context()), gpu.ErrWorkerLost)
		require.ErrorContains(t, job.PullSparse(b.Keys, b.Blank()), "worker 2 at ")
		_, err := job.Capture(t.Context(), checkpoint.CaptureRequest{})
		require.ErrorIs(t, err, gpu.ErrWorkerLost)
	}
	for _, key := range b.Keys[0] {
		require.Zero(t, group.Jobs[0].Row(key)[rowrule.Show])
	}
}

// saveApart saves each cache by itself, and offers the shares together.
func saveApart(t *testing.T, jobs ...*cachetest.Job) *checkpoint.Source {
	source := &checkpoint.Source{WorldSize: 1}
	for _, job := range jobs {
		disk := memfs.NewDisk()
		stored, err := checkpoint.Store{FS: disk}.Inspect(t.Context(), job.Save(cachetest.OpenSaver(t, disk, checkpoint.Options{})).Number)
		require.NoError(t, err)
		source.Shares = append(source.Shares, stored.Source("cache").Shares...)
	}
	return source
}

func restore(job *cachetest.Job, source *checkpoint.Source) error {
	staged, err := job.Restore(context.Background(), source)
	if err == nil {
		staged.Apply()
	}
	return err
}

func TestLockStepPassMovesBetweenOneCacheAndGroups(t *testing.T) {
	options := cachetest.Options(nil)
	batches := cachetest.Batches(4, options.Slots, 6, 200)
	want, first := cachetest.NewJob(t, options), cachetest.NewJob(t, options)
	want.Begin(batches...)
	first.Begin(batches...)
	source := saveApart(t, first)
	for i, workers := range []int{3, 2, 5, 5, 1, 4} {
		group := groupOf(t, workers, options)
		group.Do(func(_ int, job *cachetest.Job) error { return restore(job, source) })
		cachetest.SameBits(t, want.Train(batches[i]), group.Train(batches[i]))
		source = saveApart(t, group.Jobs...)
	}
	last := cachetest.NewJob(t, options)
	require.NoError(t, restore(last, source))
	trained := want.End()
	cachetest.SameBits(t, trained, last.End())
}

func TestLockStepRefusesALoadThatWouldLoseRows(t *testing.T) {
	group, b := groupOf(t, 2, narrow), keysUpTo(10)
	group.Begin(b)
	before := saveApart(t, group.Jobs...)
	group.Train(b)
	after := saveApart(t, group.Jobs...)
	apart := make([]*cachetest.Job, 2)
	for worker := range apart {
		apart[worker] = cachetest.NewJob(t, gpu.Options{Slots: narrow.Slots, Worker: worker, Workers: 2})
		apart[worker].Begin(b)
	}
	alone := cachetest.NewJob(t, narrow)
	for message, err := range map[string]error{
		"lacks the open pass of worker 1": restore(alone, &checkpoint.Source{Shares: after.Shares[:1]}),
		"not saved at one step":           restore(alone, &checkpoint.Source{Shares: []*checkpoint.Share{before.Shares[0], after.Shares[1]}}),
		"2 caches with no Exchange":       restore(apart[0], after),
		"2 workers that trained apart":    restore(group.Jobs[0], saveApart(t, apart...)),
	} {
		require.ErrorIs(t, err, checkpoint.ErrIncompatible, message)
		require.ErrorContains(t, err, message)
	}
	require.NoError(t, restore(group.Jobs[0], before))
	requireAll(t, group.Try(func(_ int, job *cachetest.Job) error { return job.PullSparse(b.Keys, b.Blank()) }), nil, "must load the same checkpoint")
}

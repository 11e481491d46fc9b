package checkpoint_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

var nan = float32(math.NaN())

// A weighted is one rank's shard of a model, and a history.
type weighted struct {
	weights, history []float32
	part             checkpoint.Part
}

func newWeighted(t *testing.T, rank, worldSize int) *weighted {
	scope := new(tensor.Scope)
	w := &weighted{weights: []float32{1, 2}, history: []float32{1, 2}, part: checkpoint.Part{Name: "model", State: scope}}
	shard := tensor.Shard{Whole: []int64{2 * int64(worldSize)}, Offset: []int64{2 * int64(rank)}}
	assert.NoError(t, errors.Join(
		scope.AddShard("w", tensor.Of(w.weights, 2), shard),
		scope.AddShard("history", tensor.Of(w.history, 2), shard),
		scope.SetRole("history", health.Other),
	))
	return w
}

func (w *weighted) save(t *testing.T, tr *trainer, steps ...int64) {
	for _, step := range steps {
		_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{Step: step}, w.part)
		require.NoError(t, err)
	}
}

func storedSteps(t *testing.T, fsys fs.FS) (steps []int64) {
	infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
	require.NoError(t, err)
	for _, info := range infos {
		steps = append(steps, info.Status.Step)
	}
	return steps
}

// notFinite has an element of each float type, least significant byte first.
var notFinite = []struct {
	dtype   tensor.DType
	element []byte
}{
	{tensor.F64, []byte{1, 0, 0, 0, 0, 0, 0xf0, 0x7f}}, {tensor.F32, []byte{0, 0, 0x80, 0xff}}, {tensor.C64, []byte{1, 1, 1, 1, 0, 0, 0xc0, 0x7f}},
	{tensor.BF16, []byte{0x80, 0x7f}}, {tensor.F16, []byte{1, 0xfc}}, {tensor.F8E5M2, []byte{0x7c}}, {tensor.F8E4M3, []byte{0xff}},
	{tensor.F8E8M0, []byte{0xff}}, {tensor.F8E4M3FNUZ, []byte{0x80}}, {tensor.F8E5M2FNUZ, []byte{0x80}},
}

func TestOnePlantedValueIsAlwaysFound(t *testing.T) {
	for seed := range testenv.Cases(uint64(80)) {
		rng := rand.New(rand.NewPCG(seed, 0))
		fsys, worldSize, planted := memfs.NewBucket(), 1+rng.IntN(3), notFinite[seed%uint64(len(notFinite))]
		options := checkpoint.Options{Compress: rng.IntN(2) == 0, Incremental: rng.IntN(2) == 0, Keep: checkpoint.Policy{Last: 1}}
		if rng.IntN(2) == 0 {
			options.CacheDir = t.TempDir()
		}
		size, async := int64(8+rng.IntN(1<<(3+rng.IntN(18)))), rng.IntN(2) == 0
		victim, name, at := rng.IntN(worldSize), fmt.Sprint("t", rng.IntN(3)), rng.Int64N(size)
		j := launch(t, fsys, "first", worldSize, options)
		require.NoError(t, errors.Join(eachRank(worldSize, func(rank int) (err error) {
			scope := new(tensor.Scope)
			for i := range 3 {
				values := tensor.New(planted.dtype, size)
				for k := range values.Bytes() {
					values.Bytes()[k] = byte(1 + k%61)
				}
				err = errors.Join(err, scope.AddShard(fmt.Sprint("t", i), values, tensor.Shard{Whole: []int64{size * int64(worldSize)}, Offset: []int64{size * int64(rank)}}))
			}
			// An incremental save of step 3 stores no byte of the planted value.
			for step := int64(1); step <= 3; step++ {
				if step == 2 && rank == victim {
					copy(scope.Get(name).Bytes()[at*int64(len(planted.element)):], planted.element)
				}
				_, saveErr := j[rank].Save(t.Context(), checkpoint.SaveRequest{Status: trainstatus.Status{Step: step}, Parts: []checkpoint.Part{{Name: "model", State: scope}}, Async: async})
				err = errors.Join(err, saveErr)
			}
			err = errors.Join(err, j[rank].Close())
			assert.ErrorContains(t, j[rank].Diverged(), "the last healthy step is 1", "seed %d", seed)
			return err
		})...))
		infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
		require.NoError(t, err)
		require.Len(t, infos, 3, "seed %d", seed)
		require.Equal(t, health.Report{Scanned: true}, infos[0].Health, "seed %d", seed)
		for _, info := range infos[1:] {
			require.Len(t, info.Health.Findings, 1, "seed %d", seed)
			f := info.Health.Findings[0]
			require.Equal(t, []any{health.Diverged, name, victim, int64(1)}, []any{f.Severity, f.Name, f.Rank, f.NaNs + f.Infinities}, "seed %d", seed)
		}
	}
}

func TestPlanKeepsTheWayBack(t *testing.T) {
	severities := map[byte]health.Severity{'e': health.Expected, 'm': health.Minor, 's': health.Suspect, 'D': health.Diverged}
	for _, c := range []struct {
		run    string
		policy checkpoint.Policy
		want   []int64
	}{
		{"....DDDD", checkpoint.Policy{Last: 2}, []int64{3, 4, 5, 8}},
		{"....ssss", checkpoint.Policy{Last: 2}, []int64{3, 4, 5, 8}},
		{"....mmmm", checkpoint.Policy{Last: 2}, []int64{4, 7, 8}},
		{"eeeeeeee", checkpoint.Policy{Last: 2}, []int64{7, 8}},
		{"..mmssDD", checkpoint.Policy{Last: 1}, []int64{2, 4, 5, 6, 8}},
		{".DDD....", checkpoint.Policy{Last: 1}, []int64{1, 2, 4, 8}},
		{"..DDDDDD", checkpoint.Policy{Every: 200, Within: 24 * time.Hour, Best: 1, BestBy: "loss"}, []int64{1, 2, 3, 8}},
		{"..ssssss", checkpoint.Policy{Best: 1, BestBy: "loss"}, []int64{1, 2, 3, 6, 8}},
	} {
		infos := history(2, 3, 4, 5, 6, 1, 7, 8)
		for i := range infos {
			if severity, ok := severities[c.run[i]]; ok {
				infos[i].Health.Findings = []health.Finding{{Severity: severity}}
			}
		}
		require.Equal(t, c.want, kept(c.policy.Plan(infos, noon)), c.run)
	}
}

func TestEveryKeepsOneForEachStretchWhateverWasSaved(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var infos []checkpoint.Info
	var want []int64
	for n, step := int64(1), int64(0); n <= 200; n++ {
		previous := step
		step += 1 + rng.Int64N(400)
		if step/1000 > previous/1000 || n == 200 {
			want = append(want, n)
		}
		verdicts := checkpoint.Policy{Every: 1000}.Plan(append(infos, checkpoint.Info{Number: n, UUID: "set", Status: trainstatus.Status{Step: step}}), noon)
		infos = nil
		for _, v := range verdicts {
			if len(v.Reasons) > 0 {
				infos = append(infos, v.Info)
			}
		}
	}
	require.Equal(t, want, kept(checkpoint.Policy{}.Plan(infos, noon)))
}

func TestOnlyDivergenceMakesALoadFallBack(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		var unhealthy atomic.Int64
		options.Events = func(e checkpoint.Event) {
			if e.Kind == checkpoint.EventUnhealthy {
				unhealthy.Add(1)
			}
		}
		tr, w, store := startAlone(t, fsys, options), newWeighted(t, 0, 1), checkpoint.Store{FS: fsys}
		w.save(t, tr, 1)
		w.history[0] = nan
		w.save(t, tr, 2)
		require.NoError(t, tr.Diverged())
		w.weights[1] = nan
		w.save(t, tr, 3, 4)
		require.EqualValues(t, 3, unhealthy.Load())

		info, err := tr.LoadCheckpoint(t.Context(), w.part)
		require.NoError(t, errors.Join(err, tr.Diverged()))
		require.EqualValues(t, 2, info.Status.Step)
		require.Equal(t, []float32{1, 2}, w.weights)
		require.Len(t, info.Skipped, 2)
		require.ErrorIs(t, info.Skipped[0], checkpoint.ErrDiverged)

		selector, err := checkpoint.ParseSelector("Healthy")
		require.NoError(t, err)
		number, err := store.Select(t.Context(), selector)
		require.NoError(t, err)
		require.EqualValues(t, 1, number)
		runs, err := store.Status(t.Context())
		require.NoError(t, err)
		require.ErrorIs(t, runs[0].Problem, checkpoint.ErrDiverged)

		// A number gives any checkpoint, and a rollback to it makes restarts take it.
		_, err = tr.Rollback(t.Context(), 3, w.part)
		require.NoError(t, err)
		info, err = store.Load(t.Context(), checkpoint.Newest, w.part)
		require.NoError(t, err)
		require.EqualValues(t, 3, info.Status.Step)
	})
}

func TestARunThatNeverWasHealthyIsNoFirstRun(t *testing.T) {
	tr, w := startAlone(t, memfs.NewDisk(), checkpoint.Options{}), newWeighted(t, 0, 1)
	w.weights[0] = nan
	w.save(t, tr, 1)
	_, err := tr.Resume(t.Context(), checkpoint.LoopOptions{}, w.part)
	require.ErrorIs(t, err, checkpoint.ErrDiverged)
}

func TestAnOutageDoesNotCostTheLastHealthySave(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		tr, w := startAlone(t, view, checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}), newWeighted(t, 0, 1)
		unplugged.Store(true)
		w.save(t, tr, 1, 2, 3)
		w.weights[0] = nan
		w.save(t, tr, 4, 5, 6)
		info, err := tr.LoadCheckpoint(t.Context(), w.part)
		require.NoError(t, err)
		require.EqualValues(t, 3, info.Status.Step)
		unplugged.Store(false)
		require.NoError(t, tr.Flush(t.Context()))
		require.Equal(t, []int64{3, 6}, storedSteps(t, fsys))
	})
}

// trainRanks runs a loop of 30 steps on three ranks. poisons says whether rank 1 diverges in a step.
func trainRanks(t *testing.T, fsys fs.FS, options checkpoint.Options, when checkpoint.LoopOptions, heals bool, poisons func(step int64, attempt int) bool) (ends [3]int64, errs []error) {
	j := startRanks(t, options, fsys, fsys, fsys)
	errs = eachRank(3, func(rank int) error {
		w, when, attempt := newWeighted(t, rank, 3), when, 0
		if heals {
			when.OnDiverged = func(n int) { attempt = n }
		}
		loop, err := j[rank].Resume(t.Context(), when, w.part)
		if err != nil {
			return err
		}
		for range loop.Epochs(3) {
			for range loop.Batches(10) {
				time.Sleep(time.Second)
				w.weights[0]++
				if rank == 1 && poisons(loop.Status.Step, attempt) {
					w.weights[1] = nan
				}
			}
		}
		ends[rank] = loop.Status.Step
		assert.EqualValues(t, 1+ends[rank], w.weights[0])
		return errors.Join(loop.Err(), j[rank].Close())
	})
	return ends, errs
}

func TestLoopStopsOrHealsOnAllRanks(t *testing.T) {
	for _, async := range []bool{false, true} {
		for _, cached := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				options, when := keepLast(1), checkpoint.LoopOptions{EverySteps: 5, Async: async, MaxFailedSaves: 2}
				if cached {
					options.CacheDir = t.TempDir()
				}
				fsys := memfs.NewBucket()
				ends, errs := trainRanks(t, fsys, options, when, false, func(step int64, _ int) bool { return step == 12 })
				requireAllFail(t, errs, checkpoint.ErrDiverged)
				require.ErrorContains(t, errs[2], "w of part model on rank 1 is NaN in 1 of 2 values; the last healthy step is 10")
				require.Equal(t, [3]int64{ends[0], ends[0], ends[0]}, ends)
				require.Less(t, ends[0], int64(21))

				_, errs = trainRanks(t, fsys, options, when, true, func(step int64, _ int) bool { return step == 17 })
				require.ErrorContains(t, errs[0], "gave up after 3 attempts")
				requireAllFail(t, errs, checkpoint.ErrDiverged)

				// Before the first periodic save, in the middle, and in the last step.
				for _, at := range []int64{0, 17, 29} {
					ends, errs = trainRanks(t, memfs.NewBucket(), options, when, true, func(step int64, attempt int) bool { return step == at && attempt < 3 })
					require.NoError(t, errors.Join(errs...))
					require.Equal(t, [3]int64{30, 30, 30}, ends)
				}
			})
		}
	}
}

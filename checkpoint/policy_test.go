package checkpoint_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/trainstatus"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

// history has one checkpoint an hour up to noon, at steps 100, 200 and so on.
func history(losses ...float64) []checkpoint.Info {
	infos := make([]checkpoint.Info, len(losses))
	for i, loss := range losses {
		infos[i] = checkpoint.Info{
			Number: int64(i + 1), UUID: "set", Time: noon.Add(time.Duration(i+1-len(losses)) * time.Hour),
			Status: trainstatus.Status{Step: int64(i+1) * 100, Metrics: map[string]float64{"loss": loss}},
		}
	}
	return infos
}

func kept(verdicts []checkpoint.Verdict) (numbers []int64) {
	for _, v := range verdicts {
		if len(v.Reasons) > 0 {
			numbers = append(numbers, v.Number)
		}
	}
	return numbers
}

func TestRules(t *testing.T) {
	infos := history(math.NaN(), 0.1, math.Inf(1), 0.1, 0, 0.7)
	infos[4].Status.Metrics = nil
	for policy, want := range map[checkpoint.Policy][]int64{
		{}:                        {1, 2, 3, 4, 5, 6},
		{Last: 2}:                 {5, 6},
		{Best: 1, BestBy: "loss"}: {4, 6},
		{Best: 4, BestBy: "loss"}: {2, 3, 4, 6},
		{Best: 1, BestBy: "loss", Maximize: true}: {3, 6},
		{Best: 1, BestBy: "typo"}:                 {1, 2, 3, 4, 5, 6},
		{Every: 200}:                              {2, 4, 6},
		{Within: 2 * time.Hour}:                   {4, 5, 6},
		{Last: 2, Every: 300}:                     {3, 5, 6},
	} {
		require.Equal(t, want, kept(policy.Plan(infos, noon)), "%+v", policy)
	}
}

func TestPlanAlwaysKeepsTheBestTheNewestAndTheirBases(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		losses := make([]float64, 1+rng.IntN(12))
		for i := range losses {
			losses[i] = rng.Float64()
		}
		infos := history(losses...)
		for i := 1; i < len(infos); i++ {
			if infos[i].Pinned = rng.IntN(8) == 0; rng.IntN(2) == 0 {
				infos[i].Ancestors = []int64{1 + rng.Int64N(int64(i))}
			}
		}
		rng.Shuffle(len(infos), func(i, j int) { infos[i], infos[j] = infos[j], infos[i] })
		numbers := kept(checkpoint.Policy{Last: rng.IntN(3), Best: 1, BestBy: "loss"}.Plan(infos, noon))
		require.Subset(t, numbers, []int64{int64(len(losses)), int64(slices.Index(losses, slices.Min(losses)) + 1)})
		for _, info := range infos {
			if info.Pinned || slices.Contains(numbers, info.Number) {
				require.Subset(t, numbers, append(info.Ancestors, info.Number))
			}
		}
	}
}

func TestOrderIsNumericAndForeignFilesStay(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		foreign := []string{"ckpt-5/weights", "ckpt-00000001.bak/x", "ckpt-00000002", "notes.txt", ".ckpt/stages/mine"}
		for _, name := range append(foreign, ".ckpt/claims/99999997/record.json") {
			require.NoError(t, fs.Touch(t.Context(), fsys, name))
		}
		require.EqualValues(t, 100_000_001, mustOpen(t, fsys, keepLast(3)).mustSave(t, 1, 2, 3, 4).Number)
		require.Equal(t, []int64{2, 3, 4}, loadableSteps(t, fsys))
		require.Subset(t, allFiles(t, fsys, "."), foreign)
	})
}

func TestPinBeatsARunningPrune(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		mustOpen(t, fsys, checkpoint.Options{Deltas: true, MaxChain: 1}).mustSave(t, 1, 2, 3)
		slow, gate := holdAt(fsys, func(c fstest.Call) bool { return strings.Contains(c.Name, "doomed") })
		wait := inBackground(func() ([]checkpoint.Verdict, error) {
			return checkpoint.Store{FS: slow}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
		})
		<-gate.reached
		require.NoError(t, checkpoint.Store{FS: fsys}.Pin(t.Context(), 2))
		close(gate.opened)
		verdicts, err := wait()
		require.NoError(t, err)
		require.Equal(t, []string{"base of 2"}, verdicts[0].Reasons)
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, fsys))
	})
}

func TestPinHoldsOrSaysThatItLost(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		var pinned bool
		pin := func(fsys fs.FS) { pinned = checkpoint.Store{FS: fsys}.Pin(t.Context(), 1) == nil }
		prune := func(fsys fs.FS) {
			_, err := checkpoint.Store{FS: fsys}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
			assert.NoError(t, err)
		}
		interruptAtEveryCall := func(name string, work, rival func(fs.FS)) {
			var callsLeft atomic.Int64
			for n := int64(1); callsLeft.Load() <= 0; n++ {
				fsys := newFS()
				mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2)
				pinned = false
				callsLeft.Store(n)
				work(withCountdown(fsys, &callsLeft, func() { rival(fsys) }))
				if pinned {
					require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys), "%s interrupted at call %d", name, n)
				}
			}
		}
		interruptAtEveryCall("pin", pin, prune)
		interruptAtEveryCall("prune", prune, pin)
	})
}

func TestBestByRefusesTheCommandsSpelling(t *testing.T) {
	require.ErrorContains(t, checkpoint.Policy{Best: 1, BestBy: "loss:min"}.Validate(), `only the metric's name, "loss"`)
	require.NoError(t, checkpoint.Policy{Best: 1, BestBy: "val:loss"}.Validate())
}

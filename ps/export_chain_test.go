package ps_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps"
)

// export saves and commits. meanwhile, if set, runs while the export is open.
func (r *root) export(t require.TestingT, table *ps.SparseTable, kind ps.ExportKind, meanwhile func()) *checkpoint.Source {
	export, err := table.Export(kind)
	require.NoError(t, err)
	defer export.Commit()
	if meanwhile != nil {
		meanwhile()
	}
	return r.save(t, partsOf(export))
}

func storedBytes(src *checkpoint.Source) (size int64) {
	for _, file := range src.Shares[0].Files {
		size += file.Size()
	}
	return size
}

func TestNewestDeltaExportIsTheWholeTable(t *testing.T) {
	config, disk := ps.SparseConfig{Dim: 1}, memfs.NewDisk()
	table := newSparse(t, config)
	click(t, table, firstKeys(1000)...)
	exportAnew := func(kind ps.ExportKind) *checkpoint.Source {
		return openRoot(t, disk, checkpoint.Options{Keep: checkpoint.Policy{Last: 1}}).export(t, table, kind, nil)
	}
	base := exportAnew(ps.BaseExport)

	click(t, table, 1, 2, 5000)
	delta := exportAnew(ps.DeltaExport)
	require.Equal(t, storedBytes(base)*3/1000, storedBytes(delta))

	unchanged := exportAnew(ps.DeltaExport)
	require.Zero(t, storedBytes(unchanged))
	require.Len(t, storedRows(t, unchanged), 1001)
	require.Equal(t, pull(t, table, 1, 999, 5000), pull(t, loadServers(t, config, 1, unchanged)[0], 1, 999, 5000))
}

func TestDeltaExportThatCannotBuildOnTheLastIsABase(t *testing.T) {
	for name, interrupt := range map[string]func(*testing.T, *ps.SparseTable, *root){
		"a rollback": func(t *testing.T, table *ps.SparseTable, _ *root) { restore(t, table, saved(t, table)) },
		"a failure": func(t *testing.T, table *ps.SparseTable, _ *root) {
			export, err := table.Export(ps.DeltaExport)
			require.NoError(t, err)
			export.Discard()
		},
		"another table's export": func(t *testing.T, _ *ps.SparseTable, r *root) {
			r.export(t, newSparse(t, exportConfig), ps.BaseExport, nil)
		},
		"a damaged base": func(t *testing.T, _ *ps.SparseTable, r *root) {
			require.NoError(t, r.fs.Remove(ctx, "ckpt-00000001/0/rows-00"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			table, r := newSparse(t, ps.SparseConfig{Dim: 1}), newRoot(t)
			click(t, table, 1, 2)
			r.export(t, table, ps.BaseExport, nil)
			click(t, table, 3)
			interrupt(t, table, r)
			src := r.export(t, table, ps.DeltaExport, nil)
			require.Equal(t, ps.BaseExport, openStored(t, src).Export)
			require.Len(t, storedRows(t, src), 3)
		})
	}
}

func TestBaseExportCopiesNoRows(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{Dim: 1})
	click(t, table, firstKeys(300_000)...)
	before := table.Stats().Bytes
	exported(t, table, ps.BaseExport)
	require.Less(t, table.Stats().Bytes, before*105/100)
}

func pulledRows(t *testing.T, table *ps.SparseTable) map[uint64][]float32 {
	rows := map[uint64][]float32{}
	for _, key := range keysOf(scan(t, table)) {
		rows[key] = pull(t, table, key)
	}
	return rows
}

// With thresholds, a chain holds what was served and has not been deleted since. Without,
// that is the whole table.
func TestExportChainsFollowAnyHistory(t *testing.T) {
	seeds, deltas := testenv.Cases(40), 0
	for seed := range seeds {
		rng := rand.New(rand.NewPCG(seed, 0))
		config := ps.SparseConfig{Dim: 1, DeleteAfterUnseenDays: new(1), DecayRate: 0.9}
		if seed%2 == 0 {
			config.BaseThreshold, config.DeltaThreshold = 2, 2
		}
		table, r := newSparse(t, config), openRoot(t, memfs.NewDisk(), checkpoint.Options{MaxChain: 6})
		change := func() {
			for range rng.IntN(3) {
				click(t, table, series(rng.IntN(300), func(int) uint64 { return rng.Uint64N(400) })...)
				if rng.IntN(3) == 0 {
					table.Age(1)
					table.Shrink()
				}
			}
		}
		for range 10 {
			change()
			want := pulledRows(t, table)
			src := r.export(t, table, []ps.ExportKind{ps.BaseExport, ps.DeltaExport}[min(1, rng.IntN(8))], change)
			storedRows(t, src) // which checks their count
			got := pulledRows(t, loadServers(t, config, 1, src)[0])
			if seed%2 == 0 {
				require.Subset(t, slices.Collect(maps.Keys(want)), slices.Collect(maps.Keys(got)), "seed %d", seed)
			} else {
				require.Equal(t, want, got, "seed %d", seed)
			}
			deltas += openStored(t, src).Deltas
		}
	}
	require.Greater(t, deltas, 5*int(seeds))
}

package disk

import (
	"bytes"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

func openDatabase(t *testing.T) *database {
	cold, err := Folder(t.TempDir()).Open(0)
	require.NoError(t, err)
	t.Cleanup(cold.Close)
	return cold.(*database)
}

func (d *database) settle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.isCompacting {
		d.compacted.Wait()
	}
}

// A model has the byte that fills the value at each position.
type model map[uint64]byte

func (m model) writeTo(d *database, valueBytes int, failure error) error {
	return d.Write(func(put tiered.Put) error {
		for _, position := range slices.Sorted(maps.Keys(m)) {
			if err := put(position, bytes.Repeat([]byte{m[position]}, valueBytes)); err != nil {
				return err
			}
		}
		return failure
	})
}

func (m model) requireIn(t *testing.T, r tiered.Reader, positions []uint64) {
	got, scanned := model{}, []uint64{}
	require.NoError(t, r.Get(positions, func(i int, value []byte) error {
		got[positions[i]] = value[len(value)-1]
		return nil
	}))
	require.True(t, maps.Equal(m, got), "lookups")
	clear(got)
	for shard := range rowstore.Shards {
		require.NoError(t, r.Scan(shard, func(position uint64, value []byte) error {
			got[position], scanned = value[0], append(scanned, position)
			return nil
		}))
	}
	require.True(t, maps.Equal(m, got), "scans")
	require.True(t, slices.Equal(slices.Sorted(maps.Keys(m)), scanned), "the order of scans")
}

func TestTheDatabaseIsAMapWithSnapshots(t *testing.T) {
	for valueBytes, count := range map[int]int{1: 3000, 120: 6000, 1015: 1200, 70_000: 20} {
		d, random := openDatabase(t), rand.New(rand.NewPCG(1, uint64(valueBytes)))
		d.filterBudget = int64(count / 2) // too little for all
		positions := []uint64{0, math.MaxUint64}
		for i := range count {
			positions = append(positions, rowrule.Mix(uint64(1+i))>>5) // two shards
		}
		slices.Sort(positions)
		want, then, snapshot := model{}, model{}, d.Snapshot()
		for round := range 60 {
			written := model{}
			for range random.IntN(1 + count>>random.IntN(8)) {
				written[positions[random.IntN(len(positions))]] = byte(round)
			}
			if round%7 == 6 {
				require.ErrorIs(t, written.writeTo(d, valueBytes, errors.ErrUnsupported), errors.ErrUnsupported)
				continue
			}
			require.NoError(t, written.writeTo(d, valueBytes, nil))
			maps.Copy(want, written)
			if round%25 == 4 {
				want.requireIn(t, d, positions)
				then.requireIn(t, snapshot, positions)
				snapshot.Close()
				then, snapshot = maps.Clone(want), d.Snapshot()
			}
		}
		snapshot.Close()
		d.settle()
		want.requireIn(t, d, positions)

		var extents, records int
		var filters int64
		d.current.eachRun(func(r *run) {
			extents, records, filters = extents+len(r.extents), records+r.records, filters+r.filterBytes()
		})
		require.EqualValues(t, d.space.end, (extents+len(d.space.free))*d.space.extentBytes(), "no extent is lost")
		require.LessOrEqual(t, records, 2*len(want))
		require.LessOrEqual(t, filters, d.filterBudget)
	}
}

func TestRewritingRowsDoesNotGrowTheFile(t *testing.T) {
	d, rows := openDatabase(t), model{}
	for position := range uint64(5000) {
		rows[position] = 1
	}
	var early int64
	for round := range 20 {
		require.NoError(t, rows.writeTo(d, 120, nil))
		d.settle()
		if round == 4 {
			early = d.space.end
		}
	}
	require.Equal(t, early, d.space.end)
}

func TestADamagedShardDoesNotKeepOthersFromMerging(t *testing.T) {
	d := openDatabase(t)
	const first, last = 1, math.MaxUint64
	require.NoError(t, model{first: 1}.writeTo(d, 120, nil))
	_, err := d.space.file.WriteAt([]byte{2}, positionBytes)
	require.NoError(t, err)
	for range 2 * maxRuns {
		require.NoError(t, model{first + 1: 1, last: 1}.writeTo(d, 120, nil))
		d.settle()
	}
	require.Less(t, len(d.current.shards[tiered.ShardAt(last)]), minMerge)
	require.ErrorContains(t, d.Get([]uint64{first}, nil), "checksum mismatch")
}

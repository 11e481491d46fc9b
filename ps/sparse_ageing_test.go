package ps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

func TestSetDayTakesDatesAsDates(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{})
	servers{table}.train(t, 0, 1)
	const secondOfJanuary2027 = 20_820
	for _, day := range []int{20261231, 20270101, 20270132, secondOfJanuary2027} {
		table.SetDay(day)
	}
	require.Zero(t, table.Shrink())
	require.EqualValues(t, 2, fetch(t, table, 1)[rowrule.UnseenDays])
}

func TestEndDayCountsUnseenDaysByTheCalendar(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{DeleteAfterUnseenDays: new(2)})
	for _, day := range []struct {
		date       int
		seen, kept []uint64
	}{
		{1, []uint64{1, 2}, []uint64{1, 2}},
		{2, []uint64{2}, []uint64{1, 2}},
		{3, []uint64{3}, []uint64{1, 2, 3}},
		{4, []uint64{3}, []uint64{2, 3}},
		{30, []uint64{4}, []uint64{4}}, // a gap spares the rows of that day
	} {
		servers{table}.train(t, 0, day.seen...)
		date := time.Date(2026, 1, day.date, 23, 0, 0, 0, time.FixedZone("", -8*3600))
		for _, first := range []bool{true, false} {
			_, ended, err := table.EndDay(date)
			require.NoError(t, err)
			require.Equal(t, first, ended)
			require.ElementsMatch(t, day.kept, keysOf(scan(t, table)), "day %d", day.date)
		}
	}
}

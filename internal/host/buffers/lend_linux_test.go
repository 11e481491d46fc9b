package buffers

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestReserveGivesBackMemory(t *testing.T) {
	b, err := New()
	require.NoError(t, err)
	defer b.Close()
	for _, size := range []int64{8 * hugePageSize, 2 * hugePageSize, 0, 3 * hugePageSize} {
		lent, err := b.Reserve(context.Background(), size)
		require.NoError(t, err)
		require.Equal(t, size, lent.Size)
		var stat unix.Stat_t
		require.NoError(t, unix.Fstat(int(b.File().Fd()), &stat))
		require.Equal(t, size, stat.Blocks*512)
	}
}

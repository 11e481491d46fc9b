package client_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
)

const denseSize = 10

// counters are tables that add up what is pushed: the dense one in its weights,
// and the sparse one in each row's show count.
func counters(mode ps.Mode, trainers int) server.Options {
	return server.Options{
		Dense:    map[string]ps.DenseConfig{"dense": {Size: denseSize, Optimizer: ps.Sum, Mode: mode}},
		Sparse:   map[string]ps.SparseConfig{"sparse": {Dim: 2, Mode: mode}},
		Trainers: trainers,
	}
}

// eachTransport runs test with a client in process, and over TCP to one and to three servers.
func eachTransport(t *testing.T, opts server.Options, test func(*testing.T, *client.Client)) {
	t.Run("in process", func(t *testing.T) {
		s, err := server.Open(t.Context(), fs.Local(t.TempDir()), opts)
		require.NoError(t, err)
		c, err := client.InProcess(t.Context(), s, client.Options{})
		require.NoError(t, err)
		test(t, c)
		require.NoError(t, c.Close())
		require.NoError(t, s.Close())
	})
	t.Run("1 server", func(t *testing.T) { test(t, jobtest.Start(t, 1, opts).Dial(0)) })
	t.Run("3 servers", func(t *testing.T) { test(t, jobtest.Start(t, 3, opts).Dial(0)) })
}

func denseOf(t testing.TB, c *client.Client) *client.Dense {
	d, err := c.Dense("dense")
	require.NoError(t, err)
	return d
}

func sparseOf(t testing.TB, c *client.Client) *client.Sparse {
	s, err := c.Sparse("sparse")
	require.NoError(t, err)
	return s
}

func pullDense(t *testing.T, c *client.Client) []float32 {
	d := denseOf(t, c)
	weights := make([]float32, d.Config().Size)
	require.NoError(t, d.Pull(t.Context(), weights))
	return weights
}

func pullSparse(t *testing.T, c *client.Client, keys []uint64) []float32 {
	s := sparseOf(t, c)
	values := make([]float32, len(keys)*s.Config().Layout().PullWidth)
	require.NoError(t, s.Pull(t.Context(), keys, values))
	return values
}

func filled(n int, value float32) []float32 { return slices.Repeat([]float32{value}, n) }

func series[T uint64 | float32](n int, first T) []T {
	s := make([]T, n)
	for i := range s {
		s[i] = first + T(i)
	}
	return s
}

var countedKeys = series[uint64](20, 0)

// count adds 1 to every counter.
func count(t *testing.T, c *client.Client) error {
	if err := denseOf(t, c).Push(t.Context(), filled(denseSize, 1)); err != nil {
		return err
	}
	return sparseOf(t, c).Push(t.Context(), countedKeys, slices.Repeat([]float32{0, 1, 0, 0, 0, 0}, len(countedKeys)))
}

func requireCounts(t *testing.T, c *client.Client, dense, sparse float32) {
	t.Helper()
	require.Equal(t, filled(denseSize, dense), pullDense(t, c))
	for row := range slices.Chunk(pullSparse(t, c, countedKeys), 5) {
		require.Equal(t, sparse, row[0])
	}
}

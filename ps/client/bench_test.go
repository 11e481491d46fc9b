package client_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
)

// bareEcho answers a pull with bytes that it has ready, and looks nothing up.
type bareEcho struct {
	wire.UnimplementedTablesServer
	reply []byte
}

func (e bareEcho) PullSparse(context.Context, *wire.TableRequest) (*wire.Values, error) {
	return &wire.Values{Values: e.reply}, nil
}

// BenchmarkLoopbackPull compares pulls of uniform keys with a stock gRPC server and
// client that exchange the same bytes. The two take turns, so both see the same load.
//
// About 45% of a pull goes to lookups, 10% to finding repeated keys, and the rest to gRPC and
// the kernel. Splitting a batch to overlap them is slower, and two cores look up no faster.
func BenchmarkLoopbackPull(b *testing.B) {
	const batch, width, turns, callsPerTurn = 4096, 16, 10, 100
	for _, rows := range []int{1e6, 10e6} {
		b.Run(fmt.Sprint(rows/1e6, "M"), func(b *testing.B) {
			ctx, random := b.Context(), rand.New(rand.NewPCG(1, 2))
			config := ps.SparseConfig{Dim: width, Mode: ps.Geo}
			table := sparseOf(b, jobtest.Start(b, 1, server.Options{Sparse: map[string]ps.SparseConfig{"sparse": config}}).Dial(0))
			for first, ones := 0, filled(100_000*width, 1); first < rows; first += 100_000 {
				require.NoError(b, table.Set(ctx, series(100_000, uint64(first)), ones))
			}
			keys := make([]uint64, turns*callsPerTurn*batch)
			for i := range keys {
				keys[i] = random.Uint64N(uint64(rows))
			}
			values := make([]float32, batch*width)

			echoServer, listener := grpc.NewServer(), jobtest.Listen(b, "127.0.0.1:0")
			wire.RegisterTablesServer(echoServer, bareEcho{reply: make([]byte, 4*len(values))})
			go func() { _ = echoServer.Serve(listener) }()
			defer echoServer.Stop()
			conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
			require.NoError(b, err)
			defer conn.Close()

			timeTurn := func(turn int, call func(keys []uint64) error) time.Duration {
				start := time.Now()
				for i := range callsPerTurn {
					if err := call(keys[(turn*callsPerTurn+i)*batch:][:batch]); err != nil {
						b.Fatal(err)
					}
				}
				return time.Since(start)
			}
			var pulling, echoing time.Duration
			for b.Loop() {
				for turn := range turns {
					pulling += timeTurn(turn, func(keys []uint64) error { return table.Pull(ctx, keys, values) })
					echoing += timeTurn(turn, func(keys []uint64) error {
						_, err := wire.NewTablesClient(conn).PullSparse(ctx, &wire.TableRequest{Keys: mem.Bytes(keys)})
						return err
					})
				}
			}
			require.Equal(b, filled(batch*width, 1), values)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*len(keys))/pulling.Seconds()/1e6, "Mkeys/s")
			b.ReportMetric(float64(b.N*len(keys))/echoing.Seconds()/1e6, "echo-Mkeys/s")
			b.ReportMetric(echoing.Seconds()/pulling.Seconds(), "x-echo")
		})
	}
}

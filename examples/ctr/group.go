package main

import (
	"cmp"
	"context"
	"net"
	"os"
	"time"

	"github.com/ckpt/ckpt/gpu/mesh"
)

// A group is a gpu.Exchange whose mesh comes later, once all trainers have loaded.
type group struct {
	place
	*mesh.Mesh
}

func (g *group) Place() (worker, workers int) { return g.lane, g.lanes }

// joinGroup links the trainers that hold caches. Each listens on a free port, and tells the others
// through the servers, so no address outlives a rollback.
func (t *trainer) joinGroup(ctx context.Context) (*mesh.Mesh, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(os.Getenv("POD_IP"), "127.0.0.1"), "0"))
	if err != nil {
		return nil, err
	}
	addresses, err := t.tradeAddresses(ctx, listener.Addr().String())
	if err != nil {
		listener.Close()
		return nil, err
	}
	joining, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() { stop(t.awaitInterruption(joining)) }()
	return mesh.Join(joining, listener, mesh.Options{Workers: addresses, Worker: t.lane, Insecure: t.insecure})
}

// tradeAddresses returns every lane's address. The trainer of a lane that embeds has the lane's number.
func (t *trainer) tradeAddresses(ctx context.Context, own string) ([]string, error) {
	for lane := range t.lanes {
		if err := t.client.Send(ctx, lane, []byte(own)); err != nil {
			return nil, err
		}
	}
	var addresses []string
	for lane := range t.lanes {
		address, err := t.client.Receive(ctx, lane)
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, string(address))
	}
	return addresses, nil
}

// awaitInterruption asks the servers, which are the first to know that a trainer has restarted and
// will never join.
func (t *trainer) awaitInterruption(ctx context.Context) error {
	weights := make([]float32, len(t.flat))
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
		}
		if err := t.weights.Pull(ctx, weights); err != nil {
			return err
		}
	}
}

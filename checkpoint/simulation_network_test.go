package checkpoint_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/peer"
)

// A simNetwork links the ranks of one launch within this process.
type simNetwork struct {
	// cross is called before a request and again before its reply, and may delay or fail either.
	cross func(from, to int, label string) error
	ends  []*simEndpoint
}

type simEndpoint struct {
	network  *simNetwork
	rank     int
	ctx      context.Context
	cancel   context.CancelFunc
	admitted chan struct{}
	handler  peer.Handler

	mu      sync.Mutex
	serving sync.WaitGroup
}

func newSimNetwork(ranks int, ctxOf func(rank int) context.Context, cross func(from, to int, label string) error) *simNetwork {
	n := &simNetwork{cross: cross}
	for rank := range ranks {
		e := &simEndpoint{network: n, rank: rank, admitted: make(chan struct{})}
		e.ctx, e.cancel = context.WithCancel(ctxOf(rank))
		n.ends = append(n.ends, e)
	}
	return n
}

func (e *simEndpoint) Card() peer.Card { return peer.Card{Address: fmt.Sprint(e.rank)} }

func (e *simEndpoint) Admit(_ []peer.Card, handler peer.Handler) {
	e.handler = handler
	close(e.admitted)
}

func (e *simEndpoint) Close() {
	e.mu.Lock()
	e.cancel()
	e.mu.Unlock()
	e.serving.Wait()
}

func (e *simEndpoint) Call(ctx context.Context, rank int, request peer.Request) (io.ReadCloser, error) {
	var args struct {
		Verb, Name, Slot string
		Path             []byte
	}
	_ = json.Unmarshal(request.Args, &args) // they only tell calls apart
	label := fmt.Sprintf("calls rank %d: %s %s%s %s%s", rank, request.Op, args.Verb, args.Slot, args.Name, args.Path)
	if err := errors.Join(e.network.cross(e.rank, rank, label), ctx.Err()); err != nil {
		return nil, err
	}
	reply, err := e.network.ends[rank].serve(ctx, request)
	if err := errors.Join(e.network.cross(e.rank, rank, label+" done"), ctx.Err()); err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(reply)), err
}

func (e *simEndpoint) serve(caller context.Context, request peer.Request) ([]byte, error) {
	select {
	case <-e.admitted:
	case <-e.ctx.Done():
	case <-time.After(peer.Patience):
		return nil, errInjected
	}
	e.mu.Lock()
	if e.ctx.Err() != nil {
		e.mu.Unlock()
		return nil, errInjected
	}
	e.serving.Add(1)
	e.mu.Unlock()
	defer e.serving.Done()
	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	defer context.AfterFunc(caller, cancel)()
	reply, err := e.handler(ctx, request)
	if err != nil {
		return nil, peer.Refusal(err.Error())
	}
	if reply == nil {
		return nil, nil
	}
	defer reply.Close()
	return io.ReadAll(reply)
}

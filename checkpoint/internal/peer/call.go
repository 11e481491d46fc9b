package peer

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
)

// maxIdle is how many connections to one rank are kept. A load reads so many ranges at once.
const maxIdle = 12

func (e *endpoint) Call(ctx context.Context, rank int, request Request) (io.ReadCloser, error) {
	w, err := e.connect(ctx, rank)
	if err != nil {
		return nil, fmt.Errorf("reach rank %d at %s: %w", rank, e.cards[rank].Address, err)
	}
	r := &reply{stream: stream{wire: w}, endpoint: e, rank: rank, stopWatching: context.AfterFunc(ctx, w.close)}
	w.sendBytes([]byte(request.Op))
	w.sendBytes(request.Args)
	var refusal []byte
	err = w.sendLast(request.Body)
	if err == nil {
		refusal, err = w.receiveBytes()
	}
	if err != nil {
		r.stopWatching()
		w.close()
		return nil, fmt.Errorf("call rank %d at %s: %w", rank, e.cards[rank].Address, cmp.Or(context.Cause(ctx), err))
	}
	if len(refusal) > 0 {
		return nil, errors.Join(Refusal(refusal), r.Close())
	}
	return r, nil
}

func (e *endpoint) connect(ctx context.Context, rank int) (*wire, error) {
	e.mu.Lock()
	if last := len(e.idle[rank]) - 1; last >= 0 {
		defer e.mu.Unlock()
		w := e.idle[rank][last]
		e.idle[rank] = e.idle[rank][:last]
		return w, nil
	}
	e.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	card := e.cards[rank]
	dialer := tls.Dialer{Config: e.config(isOnly(card.Key))}
	conn, err := dialer.DialContext(ctx, "tcp", card.Address)
	if err != nil {
		return nil, err
	}
	return newWire(conn.(*tls.Conn)), nil
}

func isOnly(wanted ed25519.PublicKey) func(ed25519.PublicKey) bool {
	return func(key ed25519.PublicKey) bool { return wanted.Equal(key) }
}

// A reply gives its connection back once it has been read whole.
type reply struct {
	stream
	endpoint     *endpoint
	rank         int
	stopWatching func() bool
	hasFailed    bool
}

func (r *reply) Read(p []byte) (int, error) {
	n, err := r.stream.Read(p)
	r.hasFailed = r.hasFailed || err != nil && !r.hasEnded
	return n, err
}

func (r *reply) Close() error {
	if r.left == 0 && !r.hasFailed {
		_, _ = r.Read(nil) // a caller that knows the length stops just before the end
	}
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if r.stopWatching() && r.hasEnded && e.ctx.Err() == nil && len(e.idle[r.rank]) < maxIdle {
		e.idle[r.rank] = append(e.idle[r.rank], r.wire)
	} else {
		r.wire.close()
	}
	return nil
}

// Package peer links the ranks of one launch, and lets nobody else in.
//
// Each rank makes a secret key when it begins to listen, and never stores or sends it. The ranks learn
// each other's public keys from the root. Both ends of a connection prove that they have one of those, over TLS 1.3.
package peer

import (
	"context"
	"io"
	"time"
)

// Patience is how long a call may go without a byte moving.
const Patience = 10 * time.Second

// A Card says where a rank listens, and how to know it.
type Card struct {
	Address string `json:"address"`
	Key     []byte `json:"key"`
}

// A Request is one call. Body may be nil.
type Request struct {
	Op   string
	Args []byte
	Body io.Reader
}

// A Handler answers the calls of other ranks. Its reply may be nil.
type Handler func(context.Context, Request) (io.ReadCloser, error)

// A Refusal is a Handler's error, as the caller gets it. Any other error is trouble on the way.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// An Endpoint is one rank's end of the links.
type Endpoint interface {
	Card() Card
	// Admit takes the cards of all ranks, in order, and lets them in. It comes once, before any Call.
	Admit(cards []Card, handler Handler)
	// Call returns a reply that ends with io.EOF only if it is whole. After an error the
	// request may or may not have been served.
	Call(ctx context.Context, rank int, request Request) (io.ReadCloser, error)
	// Close returns once no Handler runs.
	Close()
}

// Ask is Call for a short reply.
func Ask(ctx context.Context, e Endpoint, rank int, request Request) ([]byte, error) {
	reply, err := e.Call(ctx, rank, request)
	if err != nil {
		return nil, err
	}
	defer reply.Close()
	return io.ReadAll(reply)
}

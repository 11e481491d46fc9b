// Package lockstep makes the caches of several workers train as one. Each owns the rows of one
// range of keys. Every call is a fixed series of rounds, in which each worker sends a message to
// every other, so all of them see the same failures and come to the same decision.
package lockstep

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// The sentinels of package gpu.
var (
	ErrWorkerLost   = errors.New("a worker is lost")
	ErrWorkerFailed = errors.New("another worker's part failed")
)

// Exchange is gpu.Exchange, which explains it.
type Exchange interface {
	Place() (worker, workers int)
	AllToAll(ctx context.Context, messages [][]byte) ([][]byte, error)
}

// A Group is one worker's part in the calls. It makes one at a time.
type Group struct {
	Worker, Workers int
	// Pushes counts those applied in the open pass. It is the same on all workers.
	Pushes uint64

	exchange Exchange
	slots    []engine.Slot
	widest   int // the slot with the most floats
	stride   int // its width, which all rows travel at
	settings uint64
	// broken means that the workers may no longer hold the same step.
	broken error

	messages [][]byte // for the next round, by worker
	plan     plan
	asked    askedKeys
	sums     engine.Sums
}

// protocolVersion changes with the messages, so that workers of two versions refuse each other.
const protocolVersion = 1

// New returns a group whose workers must all have the same config.
func New(exchange Exchange, config engine.Config) (*Group, error) {
	g := &Group{exchange: exchange, slots: config.Slots, settings: xxh3.HashString(fmt.Sprint(protocolVersion, config))}
	g.Worker, g.Workers = exchange.Place()
	if g.Worker < 0 || g.Worker >= g.Workers {
		return nil, fmt.Errorf("the Exchange is that of worker %d among %d", g.Worker, g.Workers)
	}
	for i, slot := range g.slots {
		if slot.Width() > g.stride {
			g.widest, g.stride = i, slot.Width()
		}
	}
	g.messages = make([][]byte, g.Workers)
	return g, nil
}

// Err says why the group can neither train nor be saved any more, or is nil.
func (g *Group) Err() error { return g.broken }

// StartPass is for a pass that has been begun or loaded.
func (g *Group) StartPass(pushes uint64) { g.Pushes, g.plan.isKnown = pushes, false }

// A Call is what a round is part of.
type Call uint32

// The calls.
const (
	BeginPass Call = iota
	Pull
	Push
	EndPass
)

var callNames = map[Call]string{BeginPass: "BeginPass", Pull: "a pull", Push: "a push", EndPass: "EndPass"}

// A header starts each message. If failure is set, the rest is the error's text.
type header struct {
	call             Call
	failure          uint32 // 0, or 1 + an index into failureKinds
	settings, pushes uint64
}

// failureKinds are the errors that keep their identity. The first stands for any other.
var failureKinds = []error{nil, engine.ErrBadBatch, engine.ErrTooLarge}

// body returns size bytes with arbitrary contents, to send to a worker in the next round.
func (g *Group) body(worker, size int) []byte {
	size += mem.SizeOf[header]()
	g.messages[worker] = slices.Grow(g.messages[worker][:0], size)[:size]
	return g.messages[worker][mem.SizeOf[header]():]
}

// round sends the bodies or, if own is not nil, that error. It returns each worker's body, valid
// until the next call of body, or else it fails on every worker.
func (g *Group) round(ctx context.Context, call Call, own error) ([][]byte, error) {
	if g.broken != nil {
		return nil, g.broken
	}
	sent := header{call: call, settings: g.settings}
	if call != BeginPass {
		sent.pushes = g.Pushes
	}
	if own != nil {
		sent.failure = uint32(1 + max(0, slices.IndexFunc(failureKinds, func(kind error) bool { return errors.Is(own, kind) })))
	}
	for worker := range g.messages {
		if own != nil {
			copy(g.body(worker, len(own.Error())), own.Error())
		}
		mem.Values[header](g.messages[worker])[0] = sent
	}
	received, err := g.exchange.AllToAll(ctx, g.messages)
	if err != nil {
		g.broken = err
		return nil, err
	}
	bodies, err := g.open(received, sent)
	if own != nil || err != nil {
		g.plan.isKnown = false
	}
	switch {
	case own == nil || g.broken != nil:
		return bodies, err
	case isTooLarge(err) && !isTooLarge(own):
		return nil, errors.Join(own, err)
	}
	return nil, own
}

// isTooLarge finds the failure that all workers must report, whatever else has failed, since it
// takes a pass out of the queue.
func isTooLarge(err error) bool { return errors.Is(err, engine.ErrTooLarge) }

func (g *Group) open(messages [][]byte, sent header) (bodies [][]byte, failure error) {
	for worker, message := range messages {
		if len(message) < mem.SizeOf[header]() {
			return nil, g.malformed(worker)
		}
		headers, body := engine.Carve[header](message, 1)
		switch got := headers[0]; {
		case got.settings != sent.settings:
			g.broken = fmt.Errorf("worker %d has other slots, settings or another version than worker %d", worker, g.Worker)
		case got.call != sent.call:
			g.broken = fmt.Errorf("worker %d is in %s while worker %d is in %s; all must make the same calls, with an empty batch if need be",
				worker, callNames[got.call], g.Worker, callNames[sent.call])
		case got.pushes != sent.pushes:
			g.broken = fmt.Errorf("worker %d is %d pushes into the pass and worker %d is %d; all must load the same checkpoint", worker, got.pushes, g.Worker, sent.pushes)
		case int(got.failure) > len(failureKinds):
			return nil, g.malformed(worker)
		case got.failure != 0 && (failure == nil || isTooLarge(failureKinds[got.failure-1]) && !isTooLarge(failure)):
			failure = workerError{worker, failureKinds[got.failure-1], string(body)}
		}
		if g.broken != nil {
			return nil, g.broken
		}
		bodies = append(bodies, body)
	}
	return bodies, failure
}

func (g *Group) malformed(worker int) error {
	g.broken = fmt.Errorf("worker %d has sent a message of the wrong form", worker)
	return g.broken
}

// A workerError is another worker's error.
type workerError struct {
	worker int
	kind   error
	text   string
}

func (e workerError) Error() string        { return fmt.Sprintf("worker %d: %s", e.worker, e.text) }
func (e workerError) Is(target error) bool { return target == ErrWorkerFailed || target == e.kind }

// Agree waits for all workers, and fails on each if own is not nil on any.
func (g *Group) Agree(ctx context.Context, call Call, own error) error {
	for worker := range g.messages {
		g.body(worker, 0)
	}
	_, err := g.round(ctx, call, own)
	return err
}

// ShareKeys sends this worker's keys of a pass to their owners, and returns those that it owns.
// A key comes once for each worker that has it.
func (g *Group) ShareKeys(ctx context.Context, keys [][]uint64, own error) ([]uint64, error) {
	for worker := range keys {
		copy(g.body(worker, 8*len(keys[worker])), mem.Bytes(keys[worker]))
	}
	defer clear(g.messages) // they are far larger than those of a batch
	bodies, err := g.round(ctx, BeginPass, own)
	if err != nil {
		return nil, err
	}
	var owned []uint64
	for _, body := range bodies {
		owned = append(owned, mem.Values[uint64](body)...)
	}
	return owned, nil
}

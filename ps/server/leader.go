package server

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A leader starts sessions and saves on all servers at once.
type leader struct {
	wire.UnsafeLeaderServer
	life    context.Context
	self    *member
	members []wire.MemberClient

	// turn orders the work that involves every server. All ranks of a Saver must
	// see the same calls in the same order.
	turn sync.Mutex
	// holding is held by whoever holds the servers' barriers. It is taken before turn.
	holding sync.Mutex

	mu        sync.Mutex
	started   *startedSession   // the latest session to have begun on every server
	gathering *trainerGathering // trainers waiting for the next
	busy      string            // stateLoading or stateSaving, during that work
	busyUntil time.Time         // when it last ended
}

func newLeader(life context.Context, self *member, members []wire.MemberClient) *leader {
	return &leader{life: life, self: self, members: members}
}

// eachServer calls fn for every server at once. The first failure cancels the rest,
// which would otherwise wait for the failed rank until they time out.
func (l *leader) eachServer(ctx context.Context, fn func(ctx context.Context, i int, m wire.MemberClient) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for i, m := range l.members {
		group.Go(func() error {
			err := wire.DecodeError(fn(ctx, i, m))
			if wire.Unreachable(err) {
				return wire.Interrupted("server %d is unreachable: %v", i, err)
			} else if err != nil {
				return fmt.Errorf("server %d: %w", i, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// interruptAll wakes the trainers that wait on any server. A server that it cannot
// reach has no trainers either.
func (l *leader) interruptAll() {
	ctx, cancel := context.WithTimeout(l.life, 5*time.Second)
	defer cancel()
	_ = l.eachServer(ctx, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, _ = m.Interrupt(ctx, &wire.Empty{})
		return nil
	})
}

// interruptAllBecause gives this server's trainers, and its log, the reason.
func (l *leader) interruptAllBecause(reason error) {
	if s := l.self.session.Load(); s != nil {
		s.interrupt(reason)
	}
	l.interruptAll()
}

func (l *leader) Describe(context.Context, *wire.Empty) (*wire.Description, error) {
	return &wire.Description{Job: l.self.job}, nil
}

var (
	errLeaving   = wire.Interrupted("a server is shutting down")
	errGathering = wire.Interrupted("trainers are waiting to load")
)

// interruptAllIfLeft ends the session if err means that a server has left it.
func (l *leader) interruptAllIfLeft(err error) {
	if errors.Is(err, wire.ErrInterrupted) {
		l.interruptAllBecause(err)
	}
}

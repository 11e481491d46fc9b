package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/internal/rpc"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
)

var (
	// ErrInterrupted means that the servers may no longer hold one consistent
	// state: a server or another trainer has restarted, a barrier has timed out, or
	// a change has reached only some servers. Every call fails until [Client.Load]
	// rolls the job back, or [Client.Rejoin] succeeds.
	//
	// A client that has only ever pulled needs neither. It gets this error while the job
	// is between sessions, and its next call tries again.
	ErrInterrupted = wire.ErrInterrupted
	// ErrRefused means that a call was invalid and changed nothing.
	ErrRefused = wire.ErrRefused
)

// Options configure a Client.
type Options struct {
	// Trainer is this client's rank, from 0 to the servers' Trainers-1.
	Trainer int
	// TLS secures the connections, and may hold a client certificate.
	TLS *tls.Config
	// Token is sent with every call. Beyond loopback it needs TLS.
	Token string
	// Timeout is how long to keep trying a server that is down or frozen. The default is 10 minutes.
	Timeout time.Duration
}

// A Client is one trainer's view of all servers. It is safe for concurrent use.
// Its changes, barriers and messages take effect in the order they are made.
type Client struct {
	opts        Options
	job         wire.Job
	description []byte // job, as the leader encodes it
	conns       []grpc.ClientConnInterface
	leader      wire.LeaderClient

	life  context.Context
	close context.CancelCauseFunc

	own atomic.Pointer[ownState]
	// stateWanted is what the last barrier said: the servers are waiting to save.
	stateWanted atomic.Bool
	// trains is set by the first load or change. Until then the client follows any session.
	trains atomic.Bool

	attaching sync.Mutex
	mu        sync.Mutex
	session   *session
}

// Dial connects to servers, given as host:port in rank order, and waits for the
// first to be up. It does not disturb a job that is running.
//
// The client knows the tables as they are now. After a migration, dial again.
func Dial(ctx context.Context, servers []string, opts Options) (*Client, error) {
	if len(servers) == 0 {
		return nil, errors.New("no server addresses")
	}
	var conns []grpc.ClientConnInterface
	for i, address := range servers {
		conn, err := wire.Dial(address, opts.TLS, opts.Token)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("server %d: %w", i, err), closeAll(conns))
		}
		conns = append(conns, wire.Watch(conn, cmp.Or(opts.Timeout, rpc.DefaultTimeout)))
	}
	return connect(ctx, conns, opts)
}

// InProcess returns a client of a lone server in this process, which need not be
// serving. Nothing crosses a socket, and TLS and Token are not used.
func InProcess(ctx context.Context, s *server.Server, opts Options) (*Client, error) {
	return connect(ctx, []grpc.ClientConnInterface{s.Conn()}, opts)
}

func connect(ctx context.Context, conns []grpc.ClientConnInterface, opts Options) (*Client, error) {
	opts.Timeout = cmp.Or(opts.Timeout, rpc.DefaultTimeout)
	c := &Client{opts: opts, conns: conns, leader: wire.NewLeaderClient(conns[0])}
	c.life, c.close = context.WithCancelCause(context.Background())
	if err := c.fetchJob(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Client) fetchJob(ctx context.Context) error {
	err := c.retryWhileDown(ctx, 0, func() error {
		reply, err := c.leader.Describe(ctx, &wire.Empty{})
		c.description = reply.GetJob()
		return err
	})
	if status.Code(err) == codes.Unimplemented {
		return errors.New("the first address is not that of server 0")
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(c.description, &c.job); err != nil {
		return err
	}
	if c.job.Servers != len(c.conns) {
		return fmt.Errorf("the job has %d servers, but %d were given", c.job.Servers, len(c.conns))
	}
	if c.opts.Trainer < 0 || c.opts.Trainer >= c.job.Trainers {
		return fmt.Errorf("there is no trainer %d among %d", c.opts.Trainer, c.job.Trainers)
	}
	return nil
}

// Close abandons calls in progress, so call [Client.Flush] first. The servers go on.
func (c *Client) Close() error {
	c.close(errors.New("the client is closed"))
	return closeAll(c.conns)
}

func closeAll(conns []grpc.ClientConnInterface) error {
	var errs []error
	for _, conn := range conns {
		if closer, ok := conn.(io.Closer); ok {
			if err := closer.Close(); status.Code(err) != codes.Canceled { // Canceled: closed before
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}

// eachServer runs fn for all servers at once. A failure cancels the others, unless
// it is a refusal: then it matters whether they refused too.
func (c *Client) eachServer(ctx context.Context, fn func(ctx context.Context, server int) error) error {
	if len(c.conns) == 1 {
		return fn(ctx, 0)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	errs := make([]error, len(c.conns))
	var all sync.WaitGroup
	for server := range c.conns {
		all.Go(func() {
			errs[server] = fn(ctx, server)
			if errs[server] != nil && !errors.Is(errs[server], ErrRefused) {
				cancel(errs[server])
			}
		})
	}
	all.Wait()
	if err := cmp.Or(errs...); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

func (c *Client) checkSize(what string, bytes int) error {
	if bytes > c.job.MaxMessageBytes-wire.Envelope {
		return refusef("%s: %d bytes do not fit the message limit of %d", what, bytes, c.job.MaxMessageBytes)
	}
	return nil
}

func refusef(format string, args ...any) error { return wire.Refuse(fmt.Errorf(format, args...)) }

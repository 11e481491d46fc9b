package mesh

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/internal/rpc"
	"github.com/ckpt/ckpt/internal/wait"
)

// Options configure one worker.
type Options struct {
	// Workers holds every worker's host:port, and Worker is this one's position.
	Workers []string
	Worker  int

	// TLS secures what this worker accepts. With ClientAuth set to
	// RequireAndVerifyClientCert it also identifies the caller.
	TLS *tls.Config
	// PeerTLS secures this worker's calls to the others.
	PeerTLS *tls.Config
	// Token, if set, must be the same on all workers.
	Token string
	// Insecure allows listening beyond loopback without TLS, or with TLS but
	// neither a token nor client certificates.
	Insecure bool

	// Timeout bounds each wait for the other workers, which includes the time that they
	// take to train a batch or fetch a pass. The default is 10 minutes.
	Timeout time.Duration
}

func (o Options) validate(address string) error {
	switch {
	case o.Worker < 0 || o.Worker >= len(o.Workers):
		return fmt.Errorf("there is no Worker %d among %d Workers", o.Worker, len(o.Workers))
	case len(slices.Compact(slices.Sorted(slices.Values(o.Workers)))) < len(o.Workers):
		return fmt.Errorf("two of the Workers %q have one address", o.Workers)
	case o.Timeout < 0:
		return fmt.Errorf("a Timeout of %v is negative", o.Timeout)
	case (o.TLS == nil) != (o.PeerTLS == nil):
		return errors.New("workers that use TLS need both TLS and PeerTLS")
	}
	return cmp.Or(rpc.CheckToken(o.Token), rpc.CheckAddress(address, o.TLS, o.Token, o.Insecure))
}

// Each worker calls those before it, with one stream that lasts as long as the mesh.
const (
	serviceName = "ckpt.mesh.v1.Mesh"
	linkName    = "Link"
	// greetingKey names the caller, whom it calls, and how many workers there are.
	greetingKey    = "ckpt-workers"
	greetingFormat = "%d to %d of %d"
	redialPause    = 50 * time.Millisecond
)

// Join returns once this worker is linked to all the others, which may start in any order. It
// takes over the listener, which is where they reach it, and closes that if it fails.
func Join(ctx context.Context, listener net.Listener, opts Options) (*Mesh, error) {
	opts.Timeout = cmp.Or(opts.Timeout, rpc.DefaultTimeout)
	if err := opts.validate(listener.Addr().String()); err != nil {
		return nil, errors.Join(fmt.Errorf("join: %w", err), listener.Close())
	}
	m := &Mesh{opts: opts, links: make([]*link, len(opts.Workers)), changed: make(chan struct{}, 1)}
	m.life, m.end = context.WithCancelCause(context.Background())
	m.server = rpc.NewServer(opts.TLS, codec{})
	m.server.RegisterService(&grpc.ServiceDesc{
		ServiceName: serviceName,
		Streams:     []grpc.StreamDesc{{StreamName: linkName, Handler: m.accept, ServerStreams: true, ClientStreams: true}},
	}, nil)
	go func() { _ = m.server.Serve(listener) }() // if it fails, the others are named as missing

	obstacles := make([]error, opts.Worker) // guarded by mu
	for worker := range opts.Worker {
		go m.call(worker, &obstacles[worker])
	}
	if err := m.await(ctx, "did not join", func(l *link) bool { return l.err == nil || len(l.inbox) > 0 }); err != nil {
		m.Close()
		_ = listener.Close() // in case Serve has yet to take it
		m.mu.Lock()
		defer m.mu.Unlock()
		return nil, fmt.Errorf("join: %w", errors.Join(err, cmp.Or(obstacles...)))
	}
	return m, nil
}

// add refuses a second link to a worker. That comes from its next mesh, which must wait for ours.
func (m *Mesh) add(worker int, l *link) (isAdded bool) {
	m.update(func() {
		isAdded = m.links[worker] == nil && m.failure == nil
		if isAdded {
			m.links[worker] = l
		}
	})
	return isAdded
}

func (m *Mesh) accept(_ any, s grpc.ServerStream) error {
	if err := rpc.Authorize(s.Context(), m.opts.Token); err != nil {
		return err
	}
	var from, to, workers int
	greeting := cmp.Or(metadata.ValueFromIncomingContext(s.Context(), greetingKey)...)
	_, err := fmt.Sscanf(greeting, greetingFormat, &from, &to, &workers)
	if err != nil || to != m.opts.Worker || workers != len(m.links) || from <= to || from >= workers {
		return status.Errorf(codes.InvalidArgument, "it is worker %d of %d, and was called as worker %d of %d", m.opts.Worker, len(m.links), to, workers)
	}
	l := newLink(s)
	l.outbox <- frame{kind: welcome}
	isAdded := m.add(from, l)
	if !isAdded {
		return status.Errorf(codes.Unavailable, "it is in a group that already has a worker %d", from)
	}
	m.run(from, l)
	return nil
}

// call links to a worker as soon as that is up, and keeps the reason why it is not in obstacle.
func (m *Mesh) call(worker int, obstacle *error) {
	conn, err := rpc.Dial(m.opts.Workers[worker], m.opts.PeerTLS, m.opts.Token, codec{})
	if err != nil {
		m.end(fmt.Errorf("%s: %w", m.name(worker), err))
		return
	}
	defer conn.Close()
	for {
		s, err := m.open(conn, worker)
		if err == nil {
			m.update(func() { *obstacle = nil })
			l := newLink(s)
			isAdded := m.add(worker, l)
			if isAdded {
				m.run(worker, l)
			}
			return
		}
		reason := fmt.Errorf("%s: %s", m.name(worker), status.Convert(err).Message())
		if status.Code(err) != codes.Unavailable {
			m.end(reason)
			return
		}
		m.update(func() { *obstacle = reason })
		if err := wait.Sleep(m.life, redialPause); err != nil {
			return
		}
	}
}

func (m *Mesh) open(conn *grpc.ClientConn, worker int) (stream, error) {
	ctx := metadata.AppendToOutgoingContext(m.life, greetingKey, fmt.Sprintf(greetingFormat, m.opts.Worker, worker, len(m.links)))
	s, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, "/"+serviceName+"/"+linkName)
	if err != nil {
		return nil, err
	}
	return s, s.RecvMsg(new(partial))
}

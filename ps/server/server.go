package server

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"sync"

	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A Server holds one share of every table.
type Server struct {
	endpoint
	member *member
	leader *leader // nil except on server 0
	direct *wire.Direct
	// toLeader is how this server asks for a last save.
	toLeader wire.LeaderClient
	peers    []io.Closer
	// end cancels all background work.
	end   context.CancelFunc
	close func() error
}

// Open builds the tables and restores them from the newest checkpoint in root
// that verifies, if there is one. It writes nothing and needs no other server.
func Open(ctx context.Context, root fs.FS, opts Options) (*Server, error) {
	opts = opts.withDefaults()
	if err := opts.validate(); err != nil {
		return nil, err
	}
	if opts.Exports != nil && overlap(root, opts.Exports) {
		return nil, fmt.Errorf("the root for exports, %s, overlaps the root for checkpoints, %s; give it a folder of its own", opts.Exports, root)
	}
	job, err := json.Marshal(opts.job())
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	s := &Server{endpoint: newEndpoint(opts), end: end}
	s.close = sync.OnceValue(s.saveAndRelease)
	s.member = newMember(life, root, opts, job)
	s.registry.MustRegister(newTableMetrics(s.member.status), newJobMetrics(s.member))
	s.direct = wire.NewDirect(s.observe)
	if err := s.connect(life); err != nil {
		s.release()
		return nil, err
	}
	s.register(s.direct)
	if err := s.member.loadAtStartup(ctx); err != nil {
		s.release()
		return nil, fmt.Errorf("restore from %s: %w", root, suggestMigration(err))
	}
	go s.watchJob(life, s.problem)
	return s, nil
}

// connect links the leader to every server, or this server to the leader.
func (s *Server) connect(life context.Context) error {
	dial := func(index int) (grpc.ClientConnInterface, error) {
		if index == s.opts.Index {
			return s.direct, nil
		}
		conn, err := wire.Dial(s.opts.Servers[index], s.opts.PeerTLS, s.opts.Token)
		if err != nil {
			return nil, fmt.Errorf("server %d: %w", index, err)
		}
		s.peers = append(s.peers, conn)
		return wire.Watch(conn, s.opts.Timeout), nil
	}
	conn, err := dial(0)
	if err != nil {
		return err
	}
	s.toLeader = wire.NewLeaderClient(conn)
	if s.opts.Index != 0 {
		return nil
	}
	members := make([]wire.MemberClient, len(s.opts.Servers))
	for i := range members {
		conn, err = dial(i)
		if err != nil {
			return err
		}
		members[i] = wire.NewMemberClient(conn)
	}
	s.leader = newLeader(life, s.member, members)
	s.member.leader = s.leader
	return nil
}

func (s *Server) register(r grpc.ServiceRegistrar) {
	wire.RegisterTablesServer(r, tablesService{member: s.member})
	wire.RegisterMemberServer(r, s.member)
	if s.leader != nil {
		wire.RegisterLeaderServer(r, s.leader)
	}
}

// Conn is a connection to s from within its process, for client.InProcess.
func (s *Server) Conn() grpc.ClientConnInterface { return s.direct }

// Serve answers calls and gRPC health checks until ctx is done or a client stops
// the server. It then closes the server and the listener, and returns the error
// of [Server.Close]. It refuses an address that fails [Options.CheckAddress].
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(s.member.leaving, stop)()
	// The last save needs the other servers' calls, so serving outlasts it.
	return s.serve(ctx, listener, s.register, s.Close)
}

// ServeMetrics serves Prometheus metrics at /metrics until ctx is done, under the
// same TLS, token and address rule as [Server.Serve]. /healthz needs no token, and
// fails while the job is stuck. It closes the listener.
func (s *Server) ServeMetrics(ctx context.Context, listener net.Listener) error {
	return s.serveMetrics(ctx, listener, s.problem)
}

func (s *Server) problem() string { return s.member.progress().Problem }

// Close ends the session, and has all servers commit one last checkpoint if any
// holds unsaved changes. An error means that this server's changes since the
// previous checkpoint are lost. Later calls return the same result.
func (s *Server) Close() error { return s.close() }

func (s *Server) saveAndRelease() error {
	defer s.release()
	s.health.Shutdown()
	stopped := s.member.leaving.Err() != nil
	s.member.leave()
	if stopped {
		return nil // the client asked for the save first, and got its error
	}
	session := s.member.session.Load()
	if session == nil {
		return nil // nothing has changed, and the other servers cannot save without this one
	}
	_, err := s.toLeader.Drain(s.member.life, &wire.DrainRequest{Session: session.id})
	if err != nil && s.member.hasUnsavedChanges() {
		return fmt.Errorf("save before exit: %w", wire.DecodeError(err))
	}
	return nil
}

func (s *Server) release() {
	s.end()
	s.member.closeSession()
	if all := s.member.tables.Load(); all != nil {
		all.close()
	}
	for _, peer := range s.peers {
		peer.Close()
	}
}

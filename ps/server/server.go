package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A Server holds one share of every table.
type Server struct {
	opts    Options
	member  *member
	leader  *leader // nil except on server 0
	metrics *metrics
	health  *health.Server
	direct  *wire.Direct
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
	job, err := json.Marshal(opts.job())
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	s := &Server{opts: opts, health: health.NewServer(), end: end}
	s.close = sync.OnceValue(s.saveAndRelease)
	s.member = newMember(life, root, opts, job)
	s.metrics = newMetrics(s.member)
	s.direct = wire.NewDirect(s.observe)
	if err := s.connect(life); err != nil {
		s.release()
		return nil, err
	}
	s.register(s.direct)
	if err := s.member.loadAtStartup(ctx); err != nil {
		s.release()
		return nil, fmt.Errorf("restore from %s: %w", root, err)
	}
	s.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_SERVING)
	go s.watchJob(life)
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
	if err := s.opts.CheckAddress(listener.Addr().String()); err != nil {
		return errors.Join(err, listener.Close(), s.Close())
	}
	rpc := s.newGRPCServer()
	failed := make(chan error, 1)
	go func() { failed <- rpc.Serve(listener) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	case <-s.member.leaving.Done():
	}
	// The last save needs the other servers' calls, so serving outlasts it.
	err = errors.Join(err, s.Close())
	// Replies on their way get a moment. A health watch would never end by itself.
	defer time.AfterFunc(2*time.Second, rpc.Stop).Stop()
	rpc.GracefulStop()
	return err
}

func (s *Server) newGRPCServer() *grpc.Server {
	options := []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(s.authorize, s.observe),
		grpc.ForceServerCodecV2(wire.Codec{}),
		experimental.BufferPool(wire.Buffers),
		grpc.MaxRecvMsgSize(s.opts.MaxMessageBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: wire.PingInterval}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: wire.PingInterval / 2}),
		grpc.StaticStreamWindowSize(wire.WindowBytes),
		grpc.StaticConnWindowSize(wire.WindowBytes),
		grpc.WriteBufferSize(wire.BufferBytes),
	}
	if s.opts.TLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(s.opts.TLS)))
	}
	rpc := grpc.NewServer(options...)
	s.register(rpc)
	grpc_health_v1.RegisterHealthServer(rpc, s.health)
	return rpc
}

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
	for _, peer := range s.peers {
		peer.Close()
	}
}

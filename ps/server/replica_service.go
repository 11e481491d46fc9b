package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A replica has the same three services as a server, but only their methods that read.
type (
	replicaTables struct {
		wire.UnimplementedTablesServer
		*Replica
	}
	replicaLeader struct {
		wire.UnimplementedLeaderServer
		*Replica
	}
	replicaMember struct {
		wire.UnimplementedMemberServer
		*Replica
	}
)

func (r *Replica) register(to grpc.ServiceRegistrar) {
	wire.RegisterTablesServer(to, replicaTables{Replica: r})
	wire.RegisterLeaderServer(to, replicaLeader{Replica: r})
	wire.RegisterMemberServer(to, replicaMember{Replica: r})
}

// refuseChanges says why the other methods are missing.
func refuseChanges(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	reply, err := handler(ctx, req)
	if status.Code(err) == codes.Unimplemented {
		return nil, wire.Refuse(errors.New("this is a read-only replica"))
	}
	return reply, err
}

func (r replicaLeader) Describe(context.Context, *wire.Empty) (*wire.Description, error) {
	description := new(wire.Description)
	return description, r.follower.Read(func(v *ps.Version) (err error) {
		job := r.opts.job()
		job.Dense, job.Sparse, job.Follows = v.Dense, v.Sparse, true
		description.Job, err = json.Marshal(job)
		return err
	})
}

// Attach gives a session that never ends. Each reply names its version instead.
func (replicaLeader) Attach(context.Context, *wire.JoinRequest) (*wire.Session, error) {
	return &wire.Session{Id: stateFollowing}, nil
}

func (r replicaMember) Status(context.Context, *wire.Empty) (*wire.ServerStatus, error) {
	return r.status(), nil
}

func (r replicaTables) Stats(context.Context, *wire.Empty) (*wire.StatsReply, error) {
	return &wire.StatsReply{Tables: r.status().Tables}, nil
}

func (r replicaTables) PullDense(ctx context.Context, req *wire.TableRequest) (*wire.Values, error) {
	return r.pull(ctx, req, func(v *ps.Version) (*wire.Values, error) {
		start, end := ps.DenseRange(v.Dense[req.Table].Size, v.Place)
		return r.opts.replyWithValues(end-start, func(weights []float32) error { return v.PullDense(req.Table, weights) })
	})
}

func (r replicaTables) PullSparse(ctx context.Context, req *wire.TableRequest) (*wire.Values, error) {
	keys, err := wire.Words[uint64](req.Keys)
	if err != nil {
		return nil, err
	}
	return r.pull(ctx, req, func(v *ps.Version) (*wire.Values, error) {
		width := v.Sparse[req.Table].Layout().PullWidth
		return r.opts.replyWithValues(len(keys)*width, func(values []float32) error { return v.PullSparse(req.Table, keys, values) })
	})
}

func (r replicaTables) pull(ctx context.Context, req *wire.TableRequest, read func(*ps.Version) (*wire.Values, error)) (reply *wire.Values, err error) {
	if called := int(req.GetCall().GetServer()); called != r.opts.Index {
		return nil, wire.Refuse(fmt.Errorf("replica %d was called as replica %d: the addresses are out of order", r.opts.Index, called))
	}
	var version wire.Version
	err = r.follower.Read(func(v *ps.Version) error {
		version = wire.Version{Number: v.Info.Number, UUID: v.Info.UUID}
		reply, err = read(v)
		return refuseFor(req.Table, err)
	})
	if err != nil {
		return nil, err
	}
	return reply, grpc.SetTrailer(ctx, version.Trailer())
}

package server

import (
	"context"
	"encoding/json"
	"fmt"
	"net"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A Replica answers pulls from a [ps.Follower]. Clients dial replicas as they dial a job's
// servers, and every change that they ask for is refused.
type Replica struct {
	endpoint
	follower *ps.Follower
}

// NewReplica serves follower, whose Place must be Index among the Servers. Of the other
// options it uses those for security, MaxMessageBytes, StuckAfter and Logger.
func NewReplica(follower *ps.Follower, opts Options) (*Replica, error) {
	opts = opts.withDefaults()
	if err := opts.validateEndpoint(); err != nil {
		return nil, err
	}
	err := follower.Read(func(v *ps.Version) error {
		if place := (ps.Place{Server: opts.Index, Servers: len(opts.Servers)}); v.Place != place {
			return fmt.Errorf("the follower holds share %d of %d, and the replica is %d of %d", v.Place.Server, v.Place.Servers, place.Server, place.Servers)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	r := &Replica{newEndpoint(opts), follower}
	r.registry.MustRegister(newTableMetrics(r.status), prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "ckpt_ps_follower_lag_seconds", Help: "Time since the version being served was last known to be the newest.",
	}, func() float64 {
		lag, _ := follower.Lag()
		return lag.Seconds()
	}))
	return r, nil
}

// Serve answers calls and gRPC health checks until ctx is done, under the same address rule
// as [Server.Serve]. It closes the listener, and not the follower.
func (r *Replica) Serve(ctx context.Context, listener net.Listener) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go r.watchJob(ctx, r.problem)
	return r.serve(ctx, listener, r.register, func() error {
		r.health.Shutdown()
		return nil
	}, refuseChanges)
}

// ServeMetrics is [Server.ServeMetrics] for a replica. /healthz fails while it is further
// behind than StuckAfter.
func (r *Replica) ServeMetrics(ctx context.Context, listener net.Listener) error {
	return r.serveMetrics(ctx, listener, r.problem)
}

func (r *Replica) problem() string {
	lag, err := r.follower.Lag()
	switch {
	case lag <= r.opts.StuckAfter:
		return ""
	case err != nil:
		return fmt.Sprintf("behind for %v: %v", rounded(lag), err)
	}
	return fmt.Sprintf("behind for %v", rounded(lag))
}

func (r *Replica) status() *wire.ServerStatus {
	lag, _ := r.follower.Lag()
	status := &wire.ServerStatus{Server: uint32(r.opts.Index), State: stateFollowing, Problem: r.problem(), LagNanos: int64(lag)}
	status.Tables = map[string]*wire.StatsReply_Table{}
	_ = r.follower.Read(func(v *ps.Version) error { // a closed follower has no tables
		for name, stats := range v.Stats() {
			status.Tables[name] = &wire.StatsReply_Table{Rows: stats.Rows, Bytes: stats.Bytes}
		}
		encoded, err := json.Marshal(v.Info.Status)
		status.Checkpoint, status.CheckpointUnixNanos = &wire.Checkpoint{Number: v.Info.Number, Status: encoded}, v.Info.Time.UnixNano()
		return err
	})
	return status
}

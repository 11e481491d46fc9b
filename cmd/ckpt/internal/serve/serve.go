// Package serve runs a parameter server from a configuration file and the role
// variables. It is the logic of "ckpt serve".
package serve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"

	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/role"
)

const defaultAddress = "127.0.0.1:7070"

// Ready describes a server that has restored its tables and is listening.
type Ready struct {
	Server  int    `json:"server"`
	Servers int    `json:"servers"`
	Address string `json:"address"`
	Metrics string `json:"metrics,omitempty"`
}

// Run restores the tables, calls ready, and serves until ctx is done or a client
// stops it. It saves before it returns.
func Run(ctx context.Context, config Config, place role.Options, logger *slog.Logger, ready func(Ready) error) error {
	opts, address, err := config.prepare(place, logger)
	if err != nil {
		return err
	}

	// The stores must outlast ctx, for the last save.
	lasting := context.WithoutCancel(ctx)
	root, closeRoot, err := fsurl.Open(lasting, config.Root)
	if err != nil {
		return err
	}
	defer func() { _ = closeRoot() }()
	if config.Exports != "" {
		exports, closeExports, err := fsurl.Open(lasting, config.Exports)
		if err != nil {
			return err
		}
		defer func() { _ = closeExports() }()
		opts.Exports = exports
	}
	s, err := server.Open(ctx, root, opts)
	if err != nil {
		return err
	}
	defer s.Close()
	return listenAndServe(ctx, s, address, config, opts, ready)
}

// prepare returns the options and where to serve. A restore can take minutes, so any
// refusal comes first.
func (c Config) prepare(place role.Options, logger *slog.Logger) (opts server.Options, address string, err error) {
	if c.Root == "" {
		return opts, "", errors.New("no root: set root in the file, or pass --root")
	}
	opts, err = c.options()
	if err != nil {
		return opts, "", err
	}
	opts.Logger = logger
	if err := findPlace(&opts, place); err != nil {
		return opts, "", err
	}
	address, err = listenAddress(c, opts)
	return opts, address, err
}

// A service is a server or a replica.
type service interface {
	Serve(context.Context, net.Listener) error
	ServeMetrics(context.Context, net.Listener) error
}

func listenAndServe(ctx context.Context, s service, address string, config Config, opts server.Options, ready func(Ready) error) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	defer listener.Close()
	report := Ready{Server: opts.Index, Servers: max(len(opts.Servers), 1), Address: listener.Addr().String()}
	if config.MetricsListen != "" {
		metricsCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
		defer stop()
		report.Metrics, err = startMetrics(metricsCtx, s, config.MetricsListen, opts.Logger)
		if err != nil {
			return err
		}
	}
	if err := ready(report); err != nil {
		return err
	}
	return s.Serve(ctx, listener)
}

// listenAddress returns where to serve, after checking that both that address and
// the one for metrics are allowed.
func listenAddress(config Config, opts server.Options) (string, error) {
	address := cmp.Or(config.Listen, defaultAddress)
	if len(opts.Servers) > 0 {
		address = cmp.Or(config.Listen, opts.Servers[opts.Index])
	}
	for _, address := range []string{address, cmp.Or(config.MetricsListen, address)} {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return "", err
		}
		if err := opts.CheckAddress(address); err != nil {
			return "", err
		}
	}
	return address, nil
}

// startMetrics serves metrics in the background until ctx is done, and returns the
// address that it got.
func startMetrics(ctx context.Context, s service, address string, logger *slog.Logger) (string, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", err
	}
	go func() {
		if err := s.ServeMetrics(ctx, listener); err != nil {
			logger.Error("metrics are no longer served", "error", err)
		}
	}()
	return listener.Addr().String(), nil
}

// findPlace sets which server this is. Paddle's variables win over the file.
func findPlace(opts *server.Options, place role.Options) error {
	me, err := role.Detect(place)
	if err == nil && me.Kind == role.Server {
		opts.Servers, opts.Index, opts.Trainers = me.Servers, me.Rank, me.Workers
		return nil
	}
	if err == nil && len(me.Servers) > 0 {
		return fmt.Errorf("TRAINING_ROLE is %s, and a server needs %s", me.Kind, role.Server)
	}
	// Otherwise the file says how many servers there are, and the launcher only gives the rank.
	place.WorldSize = max(len(opts.Servers), 1)
	me, err = role.Detect(place)
	opts.Index = me.Rank
	return err
}

package serve

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/role"
)

// Follow is Run for a read-only replica of the checkpoints or exports at the root. Of the
// file's tables only the names and disks count, and with none it serves all.
func Follow(ctx context.Context, config Config, place role.Options, logger *slog.Logger, ready func(Ready) error) error {
	opts, address, err := config.prepare(place, logger)
	if err != nil {
		return err
	}
	root, closeRoot, err := fsurl.Open(ctx, config.Root)
	if err != nil {
		return err
	}
	defer func() { _ = closeRoot() }()
	follower, err := ps.Follow(ctx, root, ps.FollowerOptions{
		Place:    ps.Place{Server: opts.Index, Servers: len(opts.Servers)},
		Tables:   slices.AppendSeq(slices.Collect(maps.Keys(config.Dense)), maps.Keys(config.Sparse)),
		Disks:    opts.Sparse,
		Interval: config.FollowInterval,
		Logger:   logger,
	})
	if err != nil {
		return err
	}
	defer follower.Close()
	replica, err := server.NewReplica(follower, opts)
	if err != nil {
		return err
	}
	return listenAndServe(ctx, replica, address, config, opts, ready)
}

package client

import (
	"context"
	"errors"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

var errMixedVersions = errors.New("the replicas are not at the same version")

// A versionPin is the version of the first reply. Later ones must have the same.
type versionPin struct{ atomic.Pointer[wire.Version] }

type pinKey struct{}

// AtOneVersion is for a client of replicas. It runs read, and runs it again until all the
// pulls that it makes with the given context come from one version, whose checkpoint
// number it returns. read must return their errors.
//
// A single pull never mixes versions, with or without this call.
func (c *Client) AtOneVersion(ctx context.Context, read func(context.Context) error) (number int64, err error) {
	if !c.job.Follows {
		return 0, refusef("only replicas have versions, and these are a job's servers")
	}
	pin, isNested := ctx.Value(pinKey{}).(*versionPin)
	if isNested { // the outer call holds the version, and does the repeating
		return pin.numberUnless(read(ctx))
	}
	err = c.retryWhile(ctx, func(err error) bool { return errors.Is(err, errMixedVersions) }, func() error {
		pin = new(versionPin)
		return read(context.WithValue(ctx, pinKey{}, pin))
	})
	return pin.numberUnless(err)
}

func (pin *versionPin) numberUnless(err error) (int64, error) {
	if version := pin.Load(); err == nil && version != nil {
		return version.Number, nil
	}
	return 0, err
}

// unmixed keeps the messages of one pull to one version.
func (c *Client) unmixed(pull func(context.Context, *session) error) func(context.Context, *session) error {
	if !c.job.Follows {
		return pull
	}
	return func(ctx context.Context, s *session) error {
		_, err := c.AtOneVersion(ctx, func(ctx context.Context) error { return pull(ctx, s) })
		return err
	}
}

// invokePull makes one call, and holds its reply to the version that ctx has pinned, if any.
func invokePull(ctx context.Context, invoke func(...grpc.CallOption) error) error {
	pin, isPinned := ctx.Value(pinKey{}).(*versionPin)
	if !isPinned {
		return invoke()
	}
	var trailer metadata.MD
	if err := invoke(grpc.Trailer(&trailer)); err != nil {
		return err
	}
	version, err := wire.VersionOf(trailer)
	if err == nil && !pin.CompareAndSwap(nil, &version) && *pin.Load() != version {
		return errMixedVersions
	}
	return err
}

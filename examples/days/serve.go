package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
)

// A frontEnd is a replica on loopback, and a caller that never stops asking it for the
// rows of the test set.
type frontEnd struct {
	root    fs.FS
	test    []criteo.Example
	address string
	running errgroup.Group
	end     context.CancelFunc

	// trained is the digest of the trainer's rows at each checkpoint, and replies has the
	// version and the digest of each reply.
	trained map[int64]uint64
	replies []reply
}

type reply struct {
	number int64
	digest uint64
}

func (r rows) digest() uint64 {
	encoded, _ := binary.Append(nil, binary.LittleEndian, []float32(r)) // floats have a fixed size
	return xxh3.Hash(encoded)
}

// expect records the trainer's rows at a checkpoint. The first call starts the replica.
func (f *frontEnd) expect(ctx context.Context, number int64, trainer *client.Client) error {
	if f.trained == nil {
		f.trained = map[int64]uint64{}
		if err := f.start(ctx); err != nil {
			return err
		}
	}
	pulled, err := pullRows(ctx, trainer, f.test)
	f.trained[number] = pulled.digest()
	return err
}

// sameAs expects of a checkpoint the rows of another.
func (f *frontEnd) sameAs(number, other int64) { f.trained[number] = f.trained[other] }

func (f *frontEnd) start(ctx context.Context) error {
	follower, err := ps.Follow(ctx, f.root, ps.FollowerOptions{Interval: 20 * time.Millisecond})
	if err != nil {
		return err
	}
	replica, err := server.NewReplica(follower, server.Options{})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	f.address = listener.Addr().String()
	ctx, f.end = context.WithCancel(ctx)
	f.running.Go(func() error {
		defer follower.Close()
		return replica.Serve(ctx, listener)
	})
	f.running.Go(func() error {
		for {
			number, pulled, err := f.ask(ctx)
			if ctx.Err() != nil {
				return nil //nolint:nilerr // the call was cut short on purpose
			} else if err != nil {
				return err
			}
			f.replies = append(f.replies, reply{number, pulled.digest()})
		}
	})
	return nil
}

// ask dials anew, since a client knows only the tables that were there when it connected.
func (f *frontEnd) ask(ctx context.Context) (number int64, pulled rows, _ error) {
	for {
		c, err := client.Dial(ctx, []string{f.address}, client.Options{})
		if err != nil {
			return 0, nil, err
		}
		number, err = c.AtOneVersion(ctx, func(ctx context.Context) (err error) {
			pulled, err = pullRows(ctx, c, f.test)
			return err
		})
		stats, statsErr := c.Stats(ctx)
		_, unknown := c.Sparse("pairs")
		_, isServed := stats["pairs"]
		if err := errors.Join(err, statsErr, c.Close()); err != nil || !isServed || unknown == nil {
			return number, pulled, err
		}
	}
}

// score waits for the replica to be at a checkpoint, and returns its AUC on the test set.
func (f *frontEnd) score(ctx context.Context, number int64) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		served, pulled, err := f.ask(ctx)
		if err != nil {
			return 0, fmt.Errorf("wait for checkpoint %d to be served: %w", number, err)
		}
		if served == number {
			return criteo.AUC(f.test, pulled.logits()), f.check(reply{served, pulled.digest()})
		}
	}
}

func (f *frontEnd) check(r reply) error {
	if f.trained[r.number] != r.digest {
		return fmt.Errorf("a reply from checkpoint %d does not have the trainer's rows", r.number)
	}
	return nil
}

// stop checks all the replies.
func (f *frontEnd) stop() error {
	if f.end == nil {
		return nil
	}
	f.end()
	err := f.running.Wait()
	versions := map[int64]bool{}
	for _, r := range f.replies {
		err, versions[r.number] = errors.Join(err, f.check(r)), true
	}
	if err == nil {
		fmt.Printf("all %d replies, from %d versions, had the trainer's rows\n", len(f.replies), len(versions))
	}
	return err
}

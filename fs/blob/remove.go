package blob

import (
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// deletesAtOnce is as many requests as keep their connections.
const deletesAtOnce = idleConnections

// removeEach deletes keys one by one, and passes over those that are missing.
func removeEach(ctx context.Context, keys []string, remove func(ctx context.Context, key string) error) error {
	return parallel.Each(ctx, deletesAtOnce, len(keys), func(ctx context.Context, i int) error {
		if err := remove(ctx, keys[i]); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

// A batchDelete asks in one request for objects to be deleted, by their full names. It returns
// those of which the reply does not say that they are gone.
type batchDelete func(ctx context.Context, names []string) (left []string, err error)

// inBatches deletes what it can in batches of a size, and returns the rest. Single requests must
// then delete those, or find out why not: a gateway or a token may allow them and refuse a batch.
func (send batchDelete) inBatches(ctx context.Context, names []string, size int) (left []string, _ error) {
	if send == nil || len(names) < 2 {
		return names, nil
	}
	batches := slices.Collect(slices.Chunk(names, size))
	err := parallel.Each(ctx, deletesAtOnce, len(batches), func(ctx context.Context, i int) error {
		left, err := send(ctx, batches[i])
		if err == nil {
			batches[i] = left
		} else if fs.IsTransient(err) {
			return err
		}
		return nil
	})
	return slices.Concat(batches...), err
}

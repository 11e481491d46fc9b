package atomicfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// An object store gets a few races, since the first is spoilt by setting up connections. A store
// that makes racers queue for a lock gets only one.
const (
	racers, races = 3, 4
	raceTime      = 250 * time.Millisecond
)

// Probe refuses a store on which two rivals could both publish. n is a number that the caller
// has claimed. checkClaim fails once a higher one is in use, after which a prune may sweep the probe.
func (t Tree) Probe(ctx context.Context, n int64, checkClaim func(context.Context) error) error {
	isExclusive, flaw := t.isCreateExclusive, "ignores conditional creates (If-None-Match), at least when they race"
	if t.HasRename() {
		isExclusive, flaw = t.isRenameExclusive, "renames a folder onto one that is not empty, as hdfs-fuse, s3fs and gcsfuse do"
	}
	scratch := format.NewStageDir(n)
	exclusive, err := isExclusive(ctx, scratch)
	if err != nil {
		return err
	}
	_ = t.FS.Remove(ctx, scratch) // or a later prune sweeps it
	if exclusive {
		return nil
	}
	if err := checkClaim(ctx); err != nil {
		return err
	}
	return fmt.Errorf("%s %s, so commits to it would not be safe", t.FS, flaw)
}

// isCreateExclusive races its creates, since some stores refuse a name only once it is complete.
func (t Tree) isCreateExclusive(ctx context.Context, dir string) (bool, error) {
	began := time.Now()
	for race := 0; race < races && time.Since(began) < raceTime; race++ {
		if isExclusive, err := t.hasOneWinner(ctx, path.Join(dir, strconv.Itoa(race))); !isExclusive || err != nil {
			return false, err
		}
	}
	return true, nil
}

func (t Tree) hasOneWinner(ctx context.Context, name string) (bool, error) {
	var winners atomic.Int64
	var failures [racers]error
	var racing sync.WaitGroup
	for i := range racers {
		racing.Go(func() {
			isRefused, err := isRefusal(fs.WriteFile(ctx, t.FS, name, fmt.Append(nil, i)))
			if !isRefused && err == nil {
				winners.Add(1)
			}
			failures[i] = err
		})
	}
	racing.Wait()
	return winners.Load() <= 1, cmp.Or(failures[:]...)
}

func (t Tree) isRenameExclusive(ctx context.Context, dir string) (bool, error) {
	dirFS, source, target := t.FS.(fs.DirFS), path.Join(dir, "source"), path.Join(dir, "target")
	if err := fs.Touch(ctx, dirFS, path.Join(target, "file")); err != nil {
		return false, err
	}
	if err := dirFS.Mkdir(ctx, source); err != nil {
		return false, err
	}
	return isRefusal(dirFS.Rename(ctx, source, target))
}

func isRefusal(err error) (bool, error) {
	if errors.Is(err, fs.ErrExist) {
		return true, nil
	}
	return false, err
}

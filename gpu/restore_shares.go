package gpu

import (
	"encoding/json"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// openShares are the shares that hold one cache's rows of a saved pass.
type openShares struct {
	shares []*checkpoint.Share // none if it was saved between passes
	ending bool
	pushes uint64
}

// findOpenShares picks this cache's shares. An open pass holds training that no table has, so
// each of its rows must go to exactly one cache.
func (c *Cache) findOpenShares(src *checkpoint.Source) (open openShares, _ error) {
	worker, workers := c.workerPlace(src.Rank, src.WorldSize)
	byWorker, saved, err := c.sharesInPass(src)
	if err != nil || len(byWorker) == 0 {
		return open, err
	}
	wasGroup := saved.Version == groupVersion
	if !wasGroup && saved.Workers == workers && (c.group == nil || workers == 1) {
		if own, isOpen := byWorker[worker]; isOpen {
			open.shares, open.ending = append(open.shares, own.Share), own.Ending
		}
		return open, nil
	}
	switch {
	case !wasGroup && saved.Workers > 1 && c.group != nil:
		return open, incompatible.Errorf("it was saved in mid-pass by %d workers that trained apart, and cannot resume in a group", saved.Workers)
	case !wasGroup && c.group == nil:
		return open, incompatible.Errorf("it was saved in mid-pass by %d workers and cannot resume on %d", saved.Workers, workers)
	case c.group == nil && workers > 1:
		return open, incompatible.Errorf("it was saved in mid-pass by a group, and %d caches with no Exchange cannot resume it", workers)
	}
	// Workers own equal ranges of hashes, in order.
	for owner := worker * saved.Workers / workers; owner*workers < (worker+1)*saved.Workers; owner++ {
		share, isOpen := byWorker[owner]
		if !isOpen {
			return open, incompatible.Errorf("it lacks the open pass of worker %d of %d, which has rows that worker %d of %d now owns", owner, saved.Workers, worker, workers)
		}
		open.shares = append(open.shares, share.Share)
	}
	open.ending, open.pushes = saved.Ending, saved.Pushes
	return open, nil
}

type describedShare struct {
	*checkpoint.Share
	snapshotMeta
}

// sharesInPass returns the shares that have an open pass, and the meta of one of them.
func (c *Cache) sharesInPass(src *checkpoint.Source) (byWorker map[int]describedShare, last snapshotMeta, _ error) {
	byWorker = map[int]describedShare{}
	for _, share := range src.Shares {
		var meta snapshotMeta
		err := json.Unmarshal(share.Meta, &meta)
		switch {
		case share.Kind != snapshotKind:
			return nil, last, incompatible.Errorf("it holds %q, not a cache", share.Kind)
		case err != nil || meta.Version != snapshotVersion && meta.Version != groupVersion:
			return nil, last, incompatible.Errorf("the cache was saved in a format other than version %d or %d", snapshotVersion, groupVersion)
		case !meta.InPass:
			continue
		case meta.Dim != c.config.Rule.Dim:
			return nil, last, incompatible.Errorf("its embeddings hold %d values, the table's %d", meta.Dim, c.config.Rule.Dim)
		case meta.Worker < 0 || meta.Worker >= meta.Workers:
			return nil, last, incompatible.Errorf("rank %d saved as worker %d of %d", share.Rank, meta.Worker, meta.Workers)
		case byWorker[meta.Worker].Share != nil:
			return nil, last, incompatible.Errorf("ranks %d and %d both saved as worker %d", byWorker[meta.Worker].Rank, share.Rank, meta.Worker)
		case last.InPass && !meta.isInStepWith(last):
			return nil, last, incompatible.Errorf("workers %d and %d were not saved at one step of one job", last.Worker, meta.Worker)
		}
		byWorker[meta.Worker], last = describedShare{share, meta}, meta
	}
	return byWorker, last, nil
}

func (m snapshotMeta) isInStepWith(other snapshotMeta) bool {
	return m.Version == other.Version && m.Workers == other.Workers && m.Pushes == other.Pushes &&
		(m.Version != groupVersion || m.Ending == other.Ending)
}

package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/wait"
)

// A chain is a full checkpoint and those that build on it.
type chain struct {
	mu    sync.Mutex
	ended bool
	links map[int64]link // those that are committed, by number
}

type link struct {
	storedBytes int64
	ancestors   []int64
	receipt     *format.Manifest // this rank's shares
}

// A chain that holds less than this is not worth ending.
const smallChainBytes = 64 << 10

// end makes the next save full.
func (c *chain) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
}

func (c *chain) hasEnded() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ended
}

// add records a commit, and ends the chain once keeping its next checkpoint would take
// more than twice the room of a full one. It goes by the sizes of whole checkpoints,
// so that all ranks decide alike.
func (c *chain) add(info Info, receipt *format.Manifest, isDelta bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.links == nil {
		c.links = map[int64]link{}
	}
	c.links[info.Number] = link{info.StoredBytes, info.Ancestors, receipt}
	held, largest, known := c.measure(info.Number)
	if isDelta {
		held += info.StoredBytes // the next delta keeps this one, and may be as large
	}
	if known && held > max(2*largest, smallChainBytes) {
		c.ended = true
	}
}

// measure returns the bytes that keeping checkpoint n holds on to, and the most that
// one link among those has. They are not known if the chain began with another writer.
func (c *chain) measure(n int64) (held, largest int64, known bool) {
	links, known := c.linksNeededBy(n)
	for _, l := range links {
		held, largest = held+l.storedBytes, max(largest, l.storedBytes)
	}
	return held, largest, known
}

// linksNeededBy returns the numbers and what they build on, and whether the chain knows all of that.
func (c *chain) linksNeededBy(numbers ...int64) (links []link, known bool) {
	needed := map[int64]bool{}
	for _, n := range numbers {
		needed[n] = true
	}
	for _, number := range slices.Backward(slices.Sorted(maps.Keys(c.links))) {
		if !needed[number] {
			continue
		}
		delete(needed, number)
		links = append(links, c.links[number])
		for _, ancestor := range c.links[number].ancestors {
			needed[ancestor] = true
		}
	}
	return links, len(needed) == 0
}

// storedReceipts returns this rank's shares of the committed links among numbers, and of their bases.
func (c *chain) storedReceipts(numbers []int64) (receipts []*format.Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	links, _ := c.linksNeededBy(numbers...)
	for _, l := range links {
		receipts = append(receipts, l.receipt)
	}
	return receipts
}

// endChainIfDamaged is checkBases for a save to the cache, which is acknowledged before
// rank 0 gets to check. It takes only a brief look, since an outage must not stop that save.
//
// It looks only for what base needs. The uploader may be pruning the chain's other links.
func (s *Saver) endChainIfDamaged(ctx context.Context, base *Pending) {
	c := base.chain
	if c.hasEnded() || s.uploader.lag().Err != nil {
		return
	}
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	receipts := c.storedReceipts(s.uploader.withWaitingBases(base.receipt.Number))
	if err := s.ledger.CheckOwnObjects(ctx, receipts); errors.Is(err, ErrCorrupt) {
		s.store.logger().Warn("starting a new chain with a full checkpoint", "error", err)
		c.end()
	}
}

// chooseBase returns what the next save may refer to, or nil for a full save. That
// is always the newest checkpoint, which no prune deletes. If it has looked and found
// none, the error is ErrNoCheckpoint.
func (s *Saver) chooseBase(ctx context.Context, hasContinuer bool) (base *format.Manifest, c *chain, err error) {
	c = new(chain)
	p := s.previous
	mayBuild := p != nil && (s.options.Incremental || s.options.Deltas || hasContinuer)
	if mayBuild && s.uploader != nil {
		s.endChainIfDamaged(ctx, p)
	}
	if mayBuild && !p.chain.hasEnded() {
		base, c = p.receipt, p.chain
	} else if s.mayAdopt && (s.options.Incremental || hasContinuer) {
		base, err = s.adoptNewest(ctx)
	}
	if err != nil && !errors.Is(err, ErrNoCheckpoint) && s.uploader != nil && ctx.Err() == nil {
		s.store.logger().Warn("saving in full, since the newest checkpoint cannot be read", "error", err)
		err = nil // an outage must not stop a save to the cache
	}
	s.mayAdopt = false
	// Going by numbers makes all ranks end a chain together, whatever each has seen.
	period := int64(s.options.MaxChain) + 1
	if base == nil || (base.Number-1)/period != (s.next-1)/period {
		return nil, new(chain), err
	}
	return base, c, nil
}

// adoptNewest returns this rank's shares of the newest checkpoint, or nil if they
// are damaged. An incremental save reads them whole: a job that fell
// back past them is likely to save the very same chunks again.
func (s *Saver) adoptNewest(ctx context.Context) (*format.Manifest, error) {
	rank := s.group.Rank
	c, err := s.store.Inspect(ctx, Newest)
	if errors.Is(err, ErrCorrupt) || errors.Is(err, ErrIncompatible) {
		return nil, nil
	}
	if err != nil || c.Info.Problem != nil {
		return nil, err
	}
	receipt := *c.manifest
	receipt.Shares = slices.DeleteFunc(slices.Clone(receipt.Shares), func(share format.Share) bool { return share.Rank != rank })
	if !s.options.Incremental {
		return &receipt, nil // a delta takes no chunks, and checkBases looks for the files
	}
	var files []*chunk.File
	for _, share := range receipt.Shares {
		files = append(files, c.Source(share.Part).shareOf(rank).stored.Objects()...)
	}
	damage, err := chunk.Verify(ctx, files)
	if len(damage) > 0 {
		s.store.markDamaged(ctx, s.ledger, receipt.Number)
	}
	if len(damage) > 0 || err != nil {
		return nil, err
	}
	for i, share := range receipt.Shares {
		receipt.Shares[i].Files, err = c.Source(share.Part).shareOf(rank).stored.Records(ctx)
		if err != nil {
			return nil, err
		}
	}
	return &receipt, nil
}

// checkBases runs on rank 0 before any data is written. It looks for the files of
// the checkpoints that the ranks build on, and does not read them.
func (s *Saver) checkBases(ctx context.Context, intents []intent) error {
	checked := map[int64]bool{0: true}
	for _, theirs := range intents {
		if checked[theirs.Base] {
			continue
		}
		checked[theirs.Base] = true
		err := s.ledger.CheckBase(ctx, theirs.Base)
		if errors.Is(err, ErrCorrupt) {
			return fmt.Errorf("%w: %w", format.ErrBaseDamaged, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// makeFull frees a capture from a base that has turned out to be damaged. A delta has
// to be captured again, which fails with cause once training has gone on.
func (s *Saver) makeFull(ctx context.Context, p *Pending, c *capture, cause error) error {
	p.chain.end()
	c.base = nil
	if c.hasDelta && c.async {
		return cause
	}
	p.chain = new(chain)
	if !c.hasDelta {
		return nil
	}
	c.release()
	return s.snapshotParts(ctx, c, nil)
}

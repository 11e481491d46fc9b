package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A capture is one rank's snapshots for one checkpoint, and how to store them.
type capture struct {
	rank      int
	async     bool
	parts     []Part
	snapshots []*Snapshot
	hasDelta  bool
	writer    chunk.Writer
	base      *format.Manifest // this rank's shares of the parent, or nil for a full save
	reuse     bool             // whether chunks found in base are left out
}

// captureParts freezes the parts of p. After an error no snapshot is held.
func (s *Saver) captureParts(ctx context.Context, p *Pending, async bool) (c *capture, err error) {
	c = &capture{rank: s.group.Rank, async: async, parts: p.parts, reuse: s.options.Incremental}
	c.writer = chunk.Writer{Compress: s.options.Compress, Meter: s.store.newMeter()}
	if err := errors.Join(checkParts(p.parts), p.receipt.Status.Validate()); err != nil {
		return c, err
	}
	if s.uploader != nil {
		if err := s.uploader.waitForRoom(ctx); err != nil {
			return c, err
		}
	}
	c.base, p.chain, err = s.chooseBase(ctx)
	if err != nil {
		return c, err
	}
	var mayBeDeltas []Part
	if s.options.Deltas && c.base != nil && s.previous != nil {
		mayBeDeltas = s.previous.parts
	}
	return c, s.snapshotParts(ctx, c, mayBeDeltas)
}

func (s *Saver) snapshotParts(ctx context.Context, c *capture, mayBeDeltas []Part) error {
	c.hasDelta = false
	for _, part := range c.parts {
		request := CaptureRequest{Async: c.async, Writer: s.owner.Writer, Rank: s.group.Rank, WorldSize: s.group.WorldSize}
		request.Delta = slices.ContainsFunc(mayBeDeltas, part.isSame)
		snapshot, err := part.State.Capture(ctx, request)
		if err == nil && snapshot != nil {
			c.snapshots = append(c.snapshots, snapshot)
		}
		if err == nil {
			err = checkSnapshot(snapshot, request)
		}
		if err != nil {
			c.release()
			return fmt.Errorf("capture part %q: %w", part.Name, err)
		}
		c.hasDelta = c.hasDelta || snapshot.Delta
	}
	return nil
}

// baseNumber returns the checkpoint that c may refer to, or 0.
func (c *capture) baseNumber() int64 {
	if c.base == nil || !c.reuse && !c.hasDelta {
		return 0
	}
	return c.base.Number
}

// isSame reports whether other is the same state under the same name. A delta of one
// table on top of another would be no state at all.
func (p Part) isSame(other Part) bool {
	return p.Name == other.Name && reflect.ValueOf(p.State).Comparable() && p.State == other.State
}

func checkSnapshot(snapshot *Snapshot, request CaptureRequest) error {
	switch {
	case snapshot == nil:
		return errors.New("it returned no snapshot")
	case snapshot.Delta && !request.Delta:
		return errors.New("it returned a delta where a full snapshot was asked for")
	case len(snapshot.Meta) > 0 && !json.Valid(snapshot.Meta):
		return errors.New("its Meta is not JSON")
	}
	names := make([]string, len(snapshot.Files))
	for i, file := range snapshot.Files {
		names[i] = file.Name
	}
	return format.CheckFileNames(names)
}

func checkParts(parts []Part) error {
	seen := map[string]bool{}
	for _, part := range parts {
		folded := strings.ToLower(part.Name)
		switch {
		case !format.IsPartName(part.Name):
			return fmt.Errorf("invalid part name %q: use up to 100 letters, digits, '_', '-' and '.', with no '.' first", part.Name)
		case seen[folded]:
			return fmt.Errorf("two parts are named %q", part.Name)
		case part.State == nil:
			return fmt.Errorf("part %q has no state", part.Name)
		}
		seen[folded] = true
	}
	return nil
}

// release may be called more than once.
func (c *capture) release() {
	for _, snapshot := range c.snapshots {
		if snapshot.Release != nil {
			snapshot.Release()
		}
	}
	c.snapshots = nil
}

// write stores the snapshots under dir, completes the receipt and releases them.
func (c *capture) write(ctx context.Context, to ledger.Ledger, dir string, receipt *format.Manifest) error {
	defer c.release()
	if c.reuse && c.base != nil {
		c.writer.Known = chunk.NewIndex(c.base)
	}
	files := c.listShares(receipt)
	records := receipt.Files()
	var describing sync.WaitGroup
	describing.Go(func() { c.describeShards(receipt) })
	err := parallel.Each(ctx, chunk.ParallelFiles, len(files), func(ctx context.Context, i int) error {
		file, record := files[i], records[i]
		err := to.CreatePrivate(ctx, path.Join(dir, record.Path), file.SizeHint, func(out io.Writer) error {
			return c.writer.Write(out, record, func(w io.Writer) error { return file.Write(ctx, w) })
		})
		if err != nil {
			return fmt.Errorf("write %s: %w", record.Path, err)
		}
		return nil
	})
	describing.Wait()
	if err != nil {
		return err
	}
	c.listAncestors(receipt)
	return nil
}

// listShares adds a share for each snapshot, and returns their files in the same order.
func (c *capture) listShares(receipt *format.Manifest) (files []File) {
	for i, snapshot := range c.snapshots {
		share := format.Share{
			Part: c.parts[i].Name, Rank: c.rank, Kind: snapshot.Kind, Meta: snapshot.Meta, Shared: snapshot.Shared,
			Files: make([]format.File, len(snapshot.Files)),
		}
		if snapshot.Delta {
			share.Base = c.base.UUID
		}
		for j, file := range snapshot.Files {
			storedPath := format.StoredPath(share.Part, c.rank, receipt.WorldSize, file.Name)
			share.Files[j] = c.writer.Plan(file.Name, storedPath, file.SizeHint)
		}
		receipt.Shares = append(receipt.Shares, share)
		files = append(files, snapshot.Files...)
	}
	return files
}

// describeShards gives rank 0 what it needs to check that the shards make wholes.
func (c *capture) describeShards(receipt *format.Manifest) {
	for i, snapshot := range c.snapshots {
		for _, shard := range snapshot.Shards {
			block := format.Block{Name: shard.Name, Type: shard.Type, Whole: shard.Whole, Offset: shard.Offset, Shape: shard.Shape}
			if receipt.WorldSize > 1 {
				sum := format.ChecksumOf(shard.Data)
				block.Checksum = sum[:]
			}
			receipt.Shares[i].Blocks = append(receipt.Shares[i].Blocks, block)
		}
	}
}

func (c *capture) listAncestors(receipt *format.Manifest) {
	add := func(id string) {
		if id != "" && receipt.NumberOf(id) == 0 {
			receipt.Ancestors = append(receipt.Ancestors, format.Ancestor{Number: c.base.NumberOf(id), UUID: id})
		}
	}
	for _, share := range receipt.Shares {
		add(share.Base)
	}
	for _, file := range receipt.Files() {
		for _, source := range file.Sources() {
			add(source.UUID)
		}
	}
}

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

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A capture is one rank's snapshots for one checkpoint, and how to store them.
type capture struct {
	rank      int
	parts     []Part
	snapshots []*Snapshot
	writer    chunk.Writer
	base      *format.Manifest // this rank's shares of the parent, or nil for a full save
	reuse     bool             // whether chunks found in base are left out
}

// captureParts freezes the parts for p. After an error no snapshot is held.
func (s *Saver) captureParts(ctx context.Context, p *Pending, parts []Part, async bool) (c *capture, err error) {
	c = &capture{rank: s.group.Rank, parts: slices.Clone(parts), reuse: s.options.Incremental}
	c.writer = chunk.Writer{Compress: s.options.Compress, Meter: s.store.newMeter()}
	c.base, p.chain, err = s.chooseBase(ctx)
	if err != nil {
		return c, err
	}
	p.parts = c.parts
	for _, part := range parts {
		request := CaptureRequest{Async: async, Writer: s.owner.Writer, Rank: s.group.Rank, WorldSize: s.group.WorldSize}
		request.Delta = s.options.Deltas && c.base != nil && s.previous != nil && slices.ContainsFunc(s.previous.parts, part.isSame)
		snapshot, err := part.State.Capture(ctx, request)
		if err == nil && snapshot != nil {
			c.snapshots = append(c.snapshots, snapshot)
		}
		if err == nil {
			err = checkSnapshot(snapshot, request)
		}
		if err != nil {
			c.release()
			return c, fmt.Errorf("capture part %q: %w", part.Name, err)
		}
	}
	return c, nil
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

// write stores the snapshots in folder, and fills in the receipt's shares and ancestors.
func (c *capture) write(ctx context.Context, folder chunk.Folder, receipt *format.Manifest) error {
	if c.reuse && c.base != nil {
		c.writer.Known = chunk.NewIndex(c.base)
	}
	files := c.listShares(receipt)
	records := receipt.Files()
	err := parallel.Each(ctx, chunk.ParallelFiles, len(files), func(ctx context.Context, i int) error {
		file, record := files[i], records[i]
		err := ledger.CreatePrivate(ctx, folder.FS, path.Join(folder.Dir, record.Path), file.SizeHint, func(out io.Writer) error {
			return c.writer.Write(out, record, func(w io.Writer) error { return file.Write(ctx, w) })
		})
		if err != nil {
			return fmt.Errorf("write %s: %w", record.Path, err)
		}
		return nil
	})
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

// Package receipt turns one rank's snapshots into stored files, and into the receipt that describes them.
package receipt

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/shards"
	"github.com/ckpt/ckpt/internal/storehint"
)

// A Draft is one rank's snapshots for one save, and how to store them.
type Draft struct {
	Rank, WorldSize int
	MaxInlineBytes  int64
	Snapshots       []Snapshot
	Writer          chunk.Writer
	// Base is this rank's shares of the parent, or nil for a full save. With Reuse, chunks found there are left out.
	Base  *format.Manifest
	Reuse bool
	// Footprint is what this rank is expected to add to the manifest.
	Footprint format.Footprint
}

// A Snapshot is a part's checkpoint.Snapshot.
type Snapshot struct {
	Part, Kind, Shared string
	Meta, Detail       json.RawMessage
	Delta              bool
	Shards             []Shard
	Findings           []health.Finding
	Ready              func(context.Context) error
	Files              []File
}

// Check refuses a Snapshot that could not be stored.
func (s Snapshot) Check(mayBeDelta bool) error {
	switch {
	case s.Delta && !mayBeDelta:
		return errors.New("it returned a delta where a full snapshot was asked for")
	case len(s.Meta) > 0 && !json.Valid(s.Meta):
		return errors.New("its Meta is not JSON")
	case len(s.Detail) > 0 && !json.Valid(s.Detail):
		return errors.New("its Detail is not JSON")
	}
	names := make([]string, len(s.Files))
	for i, file := range s.Files {
		names[i] = file.Name
	}
	return format.CheckFileNames(names)
}

// A Shard has the fields of checkpoint.Shard.
type Shard struct {
	Name, Type           string
	Whole, Offset, Shape []int64
	Data                 []byte
}

// A File has the fields of checkpoint.File.
type File struct {
	Name     string
	SizeHint int64
	Write    func(ctx context.Context, w io.Writer) error
	Stable   [][]byte
	Scan     func() health.Scanner
}

// FileOf returns a File that holds data.
func FileOf(name string, data []byte) File {
	return File{Name: name, SizeHint: int64(len(data)), Write: func(_ context.Context, w io.Writer) error {
		_, err := w.Write(data)
		return err
	}}
}

// Size returns the bytes that the files are expected to have.
func (d *Draft) Size() (size int64) {
	for _, snapshot := range d.Snapshots {
		for _, file := range snapshot.Files {
			size += file.SizeHint
		}
	}
	return size
}

// CheckLimits sets the footprint, and refuses shares that could never be committed.
func (d *Draft) CheckLimits() error {
	shares := d.planShares()
	forecasts, chunks := make([]format.Forecast, len(shares)), make([]format.Footprint, len(shares))
	for i, snapshot := range d.Snapshots {
		sizes := make([]int64, len(snapshot.Files))
		for j, file := range snapshot.Files {
			sizes[j] = file.SizeHint
		}
		forecasts[i] = format.ForecastShare(&shares[i], sizes, d.Writer.Compress || d.reuses(), d.reuses())
		chunks[i] = forecasts[i].Chunks
	}
	d.Footprint = format.Footprint{}
	for i, needsDetail := range d.chooseDetails(chunks) {
		d.Footprint = d.Footprint.Add(forecasts[i].Listing)
		if !needsDetail {
			d.Footprint = d.Footprint.Add(forecasts[i].Chunks)
		} else if err := forecasts[i].CheckDetail(d.Snapshots[i].Detail); err != nil {
			return fmt.Errorf("part %q: %w", shares[i].Part, err)
		}
	}
	return d.Footprint.CheckManifest()
}

func (d *Draft) reuses() bool { return d.Reuse && d.Base != nil }

// chooseDetails says which shares get a detail file. A rank takes the others to be like itself, so that it need not ask.
func (d *Draft) chooseDetails(chunks []format.Footprint) []bool {
	needsDetail := format.OverShare(chunks, d.MaxInlineBytes/int64(d.WorldSize))
	for i, snapshot := range d.Snapshots {
		needsDetail[i] = needsDetail[i] || len(snapshot.Detail) > 0
	}
	return needsDetail
}

// Write stores the snapshots under dir, and completes the receipt.
func (d *Draft) Write(ctx context.Context, to atomicfs.Tree, dir string, receipt *format.Manifest) error {
	d.Writer.Known = nil
	if d.reuses() {
		d.Writer.Known = chunk.NewIndex(d.Base)
	}
	receipt.Shares = d.planShares()
	var describing errgroup.Group
	records := receipt.Files()
	describing.Go(func() error { return d.describeShards(ctx, receipt) })
	report, err := d.writeFiles(ctx, to, dir, records)
	if err := cmp.Or(err, describing.Wait()); err != nil {
		return err
	}
	receipt.Health = report
	receipt.ListAncestors(d.Base)
	err = d.writeDetails(ctx, to, dir, receipt)
	receipt.SetVersion()
	return err
}

// planShares returns a share for each snapshot.
func (d *Draft) planShares() (shares []format.Share) {
	for _, snapshot := range d.Snapshots {
		share := format.Share{
			Part: snapshot.Part, Rank: d.Rank, Kind: snapshot.Kind, Meta: snapshot.Meta, Shared: snapshot.Shared,
			Files: make([]format.File, len(snapshot.Files)),
		}
		if snapshot.Delta {
			share.Base = d.Base.UUID
		}
		for j, file := range snapshot.Files {
			storedPath := format.StoredPath(share.Part, d.Rank, d.WorldSize, file.Name)
			share.Files[j] = d.Writer.Plan(file.Name, storedPath, file.SizeHint)
		}
		shares = append(shares, share)
	}
	return shares
}

// writeFiles completes the records, which are those of the snapshots' files in order.
func (d *Draft) writeFiles(ctx context.Context, to atomicfs.Tree, dir string, records []*format.File) (health.Report, error) {
	var files []File
	var parts []string // of the files
	var reports []health.Report
	for _, snapshot := range d.Snapshots {
		for _, file := range snapshot.Files {
			files, parts = append(files, file), append(parts, snapshot.Part)
			d.Writer.Meter.Expect(file.SizeHint)
		}
		reports = append(reports, finite.Report(snapshot.Part, d.Rank, snapshot.Findings))
	}
	ofFiles := make([]health.Report, len(files))
	err := parallel.Each(ctx, chunk.ParallelFiles, len(files), func(ctx context.Context, i int) error {
		findings, err := writeFile(ctx, d.Writer, to, dir, files[i], records[i])
		ofFiles[i] = finite.Report(parts[i], d.Rank, findings)
		return err
	})
	return health.Join(append(reports, ofFiles...)...), err
}

func writeFile(ctx context.Context, writer chunk.Writer, to atomicfs.Tree, dir string, file File, record *format.File) ([]health.Finding, error) {
	var scanner health.Scanner
	err := to.CreatePrivate(storehint.WithStable(ctx, file.Stable), path.Join(dir, record.Path), file.SizeHint, func(out io.Writer) error {
		scanner = finite.File(file.Name, file.SizeHint)
		if file.Scan != nil {
			scanner = file.Scan()
		}
		return writer.Write(out, scanner, record, func(w io.Writer) error { return file.Write(ctx, w) })
	})
	if err != nil {
		return nil, fmt.Errorf("write %s: %w", record.Path, err)
	}
	return scanner.Findings(), nil
}

// writeDetails goes by the sizes that were written, since a SizeHint may be missing.
func (d *Draft) writeDetails(ctx context.Context, to atomicfs.Tree, dir string, receipt *format.Manifest) error {
	chunks := make([]format.Footprint, len(receipt.Shares))
	for i := range receipt.Shares {
		chunks[i] = receipt.Shares[i].ChunksFootprint()
	}
	needsDetail := d.chooseDetails(chunks)
	return parallel.Each(ctx, chunk.ParallelFiles, len(needsDetail), func(ctx context.Context, i int) error {
		if !needsDetail[i] {
			return nil
		}
		share := &receipt.Shares[i]
		data, err := format.Detail{Files: share.Files, Value: d.Snapshots[i].Detail}.Encode()
		if err != nil {
			return fmt.Errorf("part %q: %w", share.Part, err)
		}
		share.Detail = format.PlanDetail(share, d.WorldSize)
		_, err = writeFile(ctx, chunk.Writer{}, to, dir, FileOf("", data), share.Detail)
		return err
	})
}

// describeShards gives rank 0 what it needs to check that the shards make wholes.
func (d *Draft) describeShards(ctx context.Context, receipt *format.Manifest) error {
	for i, snapshot := range d.Snapshots {
		if snapshot.Ready != nil {
			if err := snapshot.Ready(ctx); err != nil {
				return err
			}
		}
		for _, shard := range snapshot.Shards {
			box := shards.Box{Offset: shard.Offset, Shape: shard.Shape}
			block := format.Block{Block: shards.Block{Name: shard.Name, Type: shard.Type, Whole: shard.Whole, Box: box}}
			if receipt.WorldSize > 1 {
				sum := format.ChecksumOf(shard.Data)
				block.Checksum = sum[:]
			}
			receipt.Shares[i].Blocks = append(receipt.Shares[i].Blocks, block)
		}
	}
	return nil
}

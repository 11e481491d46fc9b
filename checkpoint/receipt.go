package checkpoint

import (
	"context"
	"fmt"
	"io"
	"path"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/shards"
)

// This file turns a capture into stored files, and into the receipt that describes them.

// checkLimits sets the footprint, and refuses shares that could never be committed.
func (c *capture) checkLimits() error {
	shares := c.planShares()
	forecasts, chunks := make([]format.Forecast, len(shares)), make([]format.Footprint, len(shares))
	for i, snapshot := range c.snapshots {
		sizes := make([]int64, len(snapshot.Files))
		for j, file := range snapshot.Files {
			sizes[j] = file.SizeHint
		}
		forecasts[i] = format.ForecastShare(&shares[i], sizes, c.writer.Compress || c.reuses(), c.reuses())
		chunks[i] = forecasts[i].Chunks
	}
	c.footprint = format.Footprint{}
	for i, needsDetail := range c.chooseDetails(chunks) {
		c.footprint = c.footprint.Add(forecasts[i].Listing)
		if !needsDetail {
			c.footprint = c.footprint.Add(forecasts[i].Chunks)
		} else if err := forecasts[i].CheckDetail(c.snapshots[i].Detail); err != nil {
			return fmt.Errorf("part %q: %w", shares[i].Part, err)
		}
	}
	return c.footprint.CheckManifest()
}

func (c *capture) reuses() bool { return c.reuse && c.base != nil }

// chooseDetails says which shares get a detail file. A rank takes the others to be like itself, so that it need not ask.
func (c *capture) chooseDetails(chunks []format.Footprint) []bool {
	needsDetail := format.OverShare(chunks, c.maxInlineBytes/int64(c.worldSize))
	for i, snapshot := range c.snapshots {
		needsDetail[i] = needsDetail[i] || len(snapshot.Detail) > 0
	}
	return needsDetail
}

// write stores the snapshots under dir, and completes the receipt.
func (c *capture) write(ctx context.Context, to atomicfs.Tree, dir string, receipt *format.Manifest) error {
	c.writer.Known = nil
	if c.reuses() {
		c.writer.Known = chunk.NewIndex(c.base)
	}
	receipt.Shares = c.planShares()
	var describing sync.WaitGroup
	records := receipt.Files()
	describing.Go(func() { c.describeShards(receipt) })
	report, err := c.writeFiles(ctx, to, dir, records)
	describing.Wait()
	if err != nil {
		return err
	}
	receipt.Health = report
	receipt.ListAncestors(c.base)
	err = c.writeDetails(ctx, to, dir, receipt)
	receipt.SetVersion()
	return err
}

// planShares returns a share for each snapshot.
func (c *capture) planShares() (shares []format.Share) {
	for i, snapshot := range c.snapshots {
		share := format.Share{
			Part: c.parts[i].Name, Rank: c.rank, Kind: snapshot.Kind, Meta: snapshot.Meta, Shared: snapshot.Shared,
			Files: make([]format.File, len(snapshot.Files)),
		}
		if snapshot.Delta {
			share.Base = c.base.UUID
		}
		for j, file := range snapshot.Files {
			storedPath := format.StoredPath(share.Part, c.rank, c.worldSize, file.Name)
			share.Files[j] = c.writer.Plan(file.Name, storedPath, file.SizeHint)
		}
		shares = append(shares, share)
	}
	return shares
}

// writeFiles completes the records, which are those of the snapshots' files in order.
func (c *capture) writeFiles(ctx context.Context, to atomicfs.Tree, dir string, records []*format.File) (health.Report, error) {
	var files []File
	var parts []string // of the files
	var reports []health.Report
	for i, snapshot := range c.snapshots {
		for _, file := range snapshot.Files {
			files, parts = append(files, file), append(parts, c.parts[i].Name)
			c.writer.Meter.Expect(file.SizeHint)
		}
		reports = append(reports, finite.Report(c.parts[i].Name, c.rank, snapshot.Findings))
	}
	ofFiles := make([]health.Report, len(files))
	err := parallel.Each(ctx, chunk.ParallelFiles, len(files), func(ctx context.Context, i int) error {
		findings, err := writeFile(ctx, c.writer, to, dir, files[i], records[i])
		ofFiles[i] = finite.Report(parts[i], c.rank, findings)
		return err
	})
	return health.Join(append(reports, ofFiles...)...), err
}

func writeFile(ctx context.Context, writer chunk.Writer, to atomicfs.Tree, dir string, file File, record *format.File) ([]health.Finding, error) {
	var scanner health.Scanner
	err := to.CreatePrivate(ctx, path.Join(dir, record.Path), file.SizeHint, func(out io.Writer) error {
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
func (c *capture) writeDetails(ctx context.Context, to atomicfs.Tree, dir string, receipt *format.Manifest) error {
	chunks := make([]format.Footprint, len(receipt.Shares))
	for i := range receipt.Shares {
		chunks[i] = receipt.Shares[i].ChunksFootprint()
	}
	needsDetail := c.chooseDetails(chunks)
	return parallel.Each(ctx, chunk.ParallelFiles, len(needsDetail), func(ctx context.Context, i int) error {
		if !needsDetail[i] {
			return nil
		}
		share := &receipt.Shares[i]
		data, err := format.Detail{Files: share.Files, Value: c.snapshots[i].Detail}.Encode()
		if err != nil {
			return fmt.Errorf("part %q: %w", share.Part, err)
		}
		share.Detail = format.PlanDetail(share, c.worldSize)
		_, err = writeFile(ctx, chunk.Writer{}, to, dir, fileOf("", data), share.Detail)
		return err
	})
}

// describeShards gives rank 0 what it needs to check that the shards make wholes.
func (c *capture) describeShards(receipt *format.Manifest) {
	for i, snapshot := range c.snapshots {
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
}

package checkpoint

import (
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"
)

const (
	parallelWrites = 8
	// Hashing less than this is not worth a goroutine.
	minOverlap = 256 << 10
)

// chunkSizeFor trades the grain of ranged reads and reuse against manifest size.
func chunkSizeFor(sizeHint int64) int64 {
	if sizeHint > 4<<30 {
		return maxChunkSize
	}
	return 1 << 20
}

// inParallel calls work for each index below count, and stops at the first error.
func inParallel(ctx context.Context, limit, count int, work func(ctx context.Context, i int) error) error {
	if count == 1 {
		return work(ctx, 0)
	}
	workers, workCtx := errgroup.WithContext(ctx)
	workers.SetLimit(limit)
	for i := range count {
		if workCtx.Err() != nil {
			workers.Go(func() error { return context.Cause(workCtx) })
			break
		}
		workers.Go(func() error { return work(workCtx, i) })
	}
	return workers.Wait()
}

// A capture is one rank's snapshots for one checkpoint, and how to store them.
type capture struct {
	rank      int
	parts     []Part
	snapshots []*Snapshot
	compress  bool
	base      *manifest // this rank's shares of the parent, or nil for a full save
	reuse     bool      // whether chunks found in base are left out
}

func (c *capture) release() {
	for _, snapshot := range c.snapshots {
		if snapshot.Release != nil {
			snapshot.Release()
		}
	}
	c.snapshots = nil
}

// write stores the snapshots under dir, and fills in m's shares and ancestors.
func (c *capture) write(ctx context.Context, store Store, dir string, m *manifest) error {
	type job struct {
		File
		record *fileRecord
	}
	var jobs []job
	progress := store.newMeter()
	for i, snapshot := range c.snapshots {
		share := shareRecord{Part: c.parts[i].Name, Rank: c.rank, Kind: snapshot.Kind, Meta: snapshot.Meta, Shared: snapshot.Shared, Files: make([]fileRecord, len(snapshot.Files))}
		if snapshot.Delta {
			share.Base = c.base.UUID
		}
		for j, file := range snapshot.Files {
			share.Files[j] = fileRecord{
				Name:      escapedName(file.Name),
				Path:      storedPath(share.Part, c.rank, m.WorldSize, file.Name),
				ChunkSize: chunkSizeFor(file.SizeHint),
			}
			jobs = append(jobs, job{file, &share.Files[j]})
			progress.expect(file.SizeHint)
		}
		m.Shares = append(m.Shares, share)
	}

	var known chunkIndex
	if c.reuse && c.base != nil {
		known = indexChunks(c.base)
	}
	err := inParallel(ctx, parallelWrites, len(jobs), func(ctx context.Context, i int) error {
		file, record := jobs[i].File, jobs[i].record
		packed := c.compress || known != nil
		if packed {
			record.Path += packedSuffix
		}
		err := store.createPrivate(ctx, path.Join(dir, record.Path), file.SizeHint, func(w io.Writer) (err error) {
			stored := &digester{next: w, chunkSize: record.ChunkSize}
			if packed {
				record.Packed, err = pack(stored, c.compress, known, func(w io.Writer) error {
					return file.Write(ctx, progress.watch(w))
				})
			} else {
				err = file.Write(ctx, progress.watch(stored))
			}
			record.digest = stored.finish()
			if err == nil {
				err = stored.err // in case Write overlooked it
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("write %s: %w", record.Path, err)
		}
		return nil
	})
	if err == nil {
		c.listAncestors(m)
	}
	return err
}

func (c *capture) listAncestors(m *manifest) {
	add := func(id string) {
		if id != "" && m.numberOf(id) == 0 {
			m.Ancestors = append(m.Ancestors, ancestor{c.base.numberOf(id), id})
		}
	}
	for _, share := range m.Shares {
		add(share.Base)
	}
	for _, file := range m.files() {
		if file.Packed != nil {
			for _, source := range file.Packed.Sources {
				add(source.UUID)
			}
		}
	}
}

// A digester checksums bytes while the next writer is busy with them.
type digester struct {
	next      io.Writer
	chunkSize int64
	digest    digest
	partial   xxh3.Hasher
	err       error
}

func (d *digester) Write(p []byte) (n int, err error) {
	if d.err != nil {
		return 0, d.err
	}
	if len(p) < minOverlap {
		d.hash(p)
	} else {
		var hashing sync.WaitGroup
		hashing.Go(func() { d.hash(p) })
		defer hashing.Wait()
	}
	n, d.err = d.next.Write(p)
	return n, d.err
}

func (d *digester) hash(p []byte) {
	for len(p) > 0 {
		n := min(int64(len(p)), d.chunkSize-d.digest.Size%d.chunkSize)
		d.digest.Size += n
		if n == d.chunkSize {
			d.add(checksumOf(p[:n]))
		} else if _, _ = d.partial.Write(p[:n]); d.digest.Size%d.chunkSize == 0 {
			d.add(d.partial.Sum128().Bytes())
			d.partial.Reset()
		}
		p = p[n:]
	}
}

func (d *digester) add(sum [checksumSize]byte) {
	d.digest.Checksums = append(d.digest.Checksums, sum[:]...)
}

func (d *digester) finish() digest {
	if d.digest.Size%d.chunkSize != 0 {
		d.add(d.partial.Sum128().Bytes())
	}
	return digest{d.digest.Size, slices.Clip(d.digest.Checksums)}
}

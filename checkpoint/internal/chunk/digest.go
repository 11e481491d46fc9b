package chunk

import (
	"io"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// Hashing less than this is not worth a goroutine.
const minOverlap = 256 << 10

// A digester checksums bytes while the next writer is busy with them.
type digester struct {
	next io.Writer
	// scanner reads each chunk while hashing it has left it in the cache.
	scanner   io.Writer
	chunkSize int64
	digest    format.Digest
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
			d.add(format.ChecksumOf(p[:n]))
		} else {
			d.hashPartOfChunk(p[:n])
		}
		_, _ = d.scanner.Write(p[:n]) // cannot fail
		p = p[n:]
	}
}

func (d *digester) hashPartOfChunk(p []byte) {
	_, _ = d.partial.Write(p) // cannot fail
	if d.digest.Size%d.chunkSize == 0 {
		d.add(d.partial.Sum128().Bytes())
		d.partial.Reset()
	}
}

func (d *digester) add(sum format.Checksum) {
	d.digest.Checksums = append(d.digest.Checksums, sum[:]...)
}

func (d *digester) finish() format.Digest {
	if d.digest.Size%d.chunkSize != 0 {
		d.add(d.partial.Sum128().Bytes())
	}
	return format.Digest{Size: d.digest.Size, Checksums: slices.Clip(d.digest.Checksums)}
}

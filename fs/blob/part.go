package blob

import (
	"io"
	"os"

	"github.com/ckpt/ckpt/internal/mem"
)

const (
	// What S3 allows of a multipart upload.
	maxParts    = 10_000
	maxPartSize = 5 << 30

	minPartSize = 8 << 20
	// maxMemoryPart is the largest part that is held in memory. With eight Creates
	// at once, buffers stay within 8 × 16 MiB + sendingBudget = 224 MiB.
	maxMemoryPart = 16 << 20
)

// partSize returns the size of the part that starts at offset. An object as large
// as its hint has equal parts, at most 9,000. Past the hint parts keep growing, so
// that even an object of unknown size reaches 5 TiB within maxParts.
func partSize(sizeHint, offset int64) int64 {
	size := max(minPartSize, sizeHint/9000+1)
	if offset > sizeHint {
		size = max(size, offset/700)
	}
	return min((size+mem.BlockSize-1)/mem.BlockSize*mem.BlockSize, maxPartSize)
}

// A part buffers one request's body, which must have a known length and be
// readable again for a retry. Past maxMemoryPart bytes it continues in a temporary
// file, so that memory does not grow with the object.
type part struct {
	limit  int64
	size   int64
	blocks [][]byte
	spool  *os.File
}

// fill appends some of p, at least one byte unless the part is full.
func (b *part) fill(p []byte) (n int, err error) {
	p = p[:min(int64(len(p)), b.limit-b.size)]
	if b.size < maxMemoryPart {
		if b.size == int64(len(b.blocks))*mem.BlockSize {
			b.blocks = append(b.blocks, mem.GetBlock())
		}
		n = copy(b.blocks[len(b.blocks)-1][b.size%mem.BlockSize:], p)
	} else if n, err = b.fillSpool(p); err != nil {
		err = storeError{text: "buffer a large part: " + err.Error()}
	}
	b.size += int64(n)
	return n, err
}

func (b *part) fillSpool(p []byte) (n int, err error) {
	if b.spool == nil {
		if b.spool, err = os.CreateTemp("", "ckpt-part-"); err != nil {
			return 0, err
		}
		// Without a name, the file goes away even if the process is killed.
		if err := os.Remove(b.spool.Name()); err != nil {
			return 0, err
		}
	}
	return b.spool.Write(p)
}

// cost is the memory that the part holds when full.
func (b *part) cost() int64 { return min(b.limit, maxMemoryPart) }

func (b *part) reader() io.ReadSeeker { return io.NewSectionReader(b, 0, b.size) }

// ReadAt is only asked for bytes that the part holds.
func (b *part) ReadAt(p []byte, offset int64) (n int, err error) {
	for n < len(p) && offset < maxMemoryPart {
		copied := copy(p[n:], b.blocks[offset/mem.BlockSize][offset%mem.BlockSize:])
		n += copied
		offset += int64(copied)
	}
	if n == len(p) {
		return n, nil
	}
	rest, err := b.spool.ReadAt(p[n:], offset-maxMemoryPart)
	return n + rest, err
}

func (b *part) free() {
	for _, block := range b.blocks {
		mem.PutBlock(block)
	}
	if b.spool != nil {
		_ = b.spool.Close() // nothing in it is needed any more
	}
}

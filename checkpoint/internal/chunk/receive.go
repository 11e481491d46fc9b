package chunk

import (
	"cmp"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/codec"
	"github.com/ckpt/ckpt/internal/mem"
)

// This file takes a span's chunks from its stream, checks them and puts them in place.

// wrongBytes is damage found in bytes that arrived without trouble.
type wrongBytes string

func (w wrongBytes) Error() string { return string(w) }

func (f *File) readChunks(r io.Reader, chunks []wantedChunk) (err error) {
	var blocks lazyBlocks
	defer blocks.release()
	var checks errgroup.Group
	for len(chunks) > 0 && err == nil {
		count, memory := f.leadingRun(chunks)
		if count > 0 {
			err = f.readRun(r, chunks[:count], memory, &checks)
		} else {
			count, err = 1, f.readChunk(r, chunks[0], &blocks)
		}
		chunks = chunks[count:]
	}
	return cmp.Or(err, checks.Wait())
}

// leadingRun counts the first chunks that can be read as one: they are stored plain, and
// wanted whole, once and side by side in memory.
func (f *File) leadingRun(chunks []wantedChunk) (count int, memory []byte) {
	memory = chunks[0].ranges[0].Data[:0]
	for _, c := range chunks {
		data, room := c.ranges[0].Data, memory[len(memory):cap(memory)]
		isWhole := len(c.ranges) == 1 && int64(len(data)) == f.record.ChunkSize && c.storedLength == f.record.ChunkSize
		if !isWhole || len(room) < len(data) || &room[0] != &data[0] || len(memory) >= mem.BlockSize {
			break
		}
		count, memory = count+1, memory[:len(memory)+len(data)]
	}
	return count, memory
}

// readRun lets r decide how much to deliver at once. A chunk that comes alone is checked
// while it is in the processor's cache. Several come from a disk, which should get its next
// request first, so those are left to checks.
func (f *File) readRun(r io.Reader, run []wantedChunk, memory []byte, checks *errgroup.Group) error {
	chunkSize := int(f.record.ChunkSize)
	for filled := 0; filled < len(memory); {
		first := filled / chunkSize
		n, err := readAtLeast(r, memory[filled:], (first+1)*chunkSize-filled)
		if err != nil {
			return err
		}
		filled += n
		arrived := run[first : filled/chunkSize]
		if len(arrived) > 1 {
			checks.Go(func() error { return f.checkInPlace(arrived) })
		} else if err := f.checkInPlace(arrived); err != nil {
			return err
		}
	}
	return nil
}

func (f *File) checkInPlace(chunks []wantedChunk) error {
	for _, c := range chunks {
		if format.ChecksumOf(c.ranges[0].Data) != f.record.Content().Checksum(c.index) {
			return f.errMismatch(c)
		}
		f.reader.meter.advance(c.storedLength)
	}
	return nil
}

func (f *File) errMismatch(c wantedChunk) error {
	start := c.index * f.record.ChunkSize
	return wrongBytes(fmt.Sprintf("checksum mismatch in bytes %d to %d", start, start+f.record.ChunkLength(c.index)))
}

func (f *File) readChunk(r io.Reader, c wantedChunk, blocks *lazyBlocks) error {
	start, length := c.index*f.record.ChunkSize, f.record.ChunkLength(c.index)
	chunk, copies := c.ranges[0].Data, c.ranges[1:]
	if int64(len(chunk)) != length {
		chunk, copies = blocks.get(0)[:length], c.ranges
	}
	stored := chunk
	if c.storedLength != length {
		stored = blocks.get(1)[:c.storedLength]
	}
	// All of a piece is read before any is decoded, so a broken stream cannot
	// pass for damage.
	if _, err := readAtLeast(r, stored, len(stored)); err != nil {
		return err
	}
	if c.storedLength != length && codec.Decode(chunk, stored) != nil || format.ChecksumOf(chunk) != f.record.Content().Checksum(c.index) {
		return f.errMismatch(c)
	}
	for _, r := range copies {
		copy(r.Data, chunk[r.Offset-start:r.end()-start])
	}
	f.reader.meter.advance(length)
	return nil
}

// readAtLeast is io.ReadAtLeast, except that it tells the file's end from a stream that
// broke with io.ErrUnexpectedEOF.
func readAtLeast(r io.Reader, p []byte, least int) (total int, err error) {
	for total < least && err == nil {
		var n int
		n, err = r.Read(p[total:])
		total += n
	}
	switch {
	case total == len(p):
		return total, nil
	case err == io.EOF: //nolint:errorlint // only a reader's own EOF is the end
		return total, wrongBytes("it is cut short")
	}
	return total, err
}

// lazyBlocks borrows blocks only when a read cannot go straight to its place.
type lazyBlocks [2][]byte

func (b *lazyBlocks) get(i int) []byte {
	if b[i] == nil {
		b[i] = mem.GetBlock()
	}
	return b[i]
}

func (b *lazyBlocks) release() {
	for _, block := range b {
		if block != nil {
			mem.PutBlock(block)
		}
	}
}

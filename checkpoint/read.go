package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/codec"
	"github.com/ckpt/ckpt/internal/mem"
)

const (
	parallelReads = 12
	// A span is read in one request. It is long enough to hide the round trips.
	maxSpanBytes = 16 << 20
)

// A StoredFile is a file of a checkpoint. Every byte it returns has been verified.
// It is safe for concurrent use.
type StoredFile struct {
	checkpoint  *Checkpoint
	record      *fileRecord
	sizeChecked atomic.Bool
}

// Name returns the name that the file had in its Snapshot.
func (f *StoredFile) Name() string { return string(f.record.Name) }

// Size returns the file's length as it was written.
func (f *StoredFile) Size() int64 { return f.record.content().Size }

// A Range is a part of a file and the memory to read it into.
type Range struct {
	Offset int64
	Data   []byte
}

func (r Range) end() int64 { return r.Offset + int64(len(r.Data)) }

// ReadAll returns the whole file.
func (f *StoredFile) ReadAll(ctx context.Context) ([]byte, error) {
	// Grow as bytes verify, so that a manifest alone cannot demand memory.
	r := f.Open(ctx, 0, -1)
	defer r.Close()
	return io.ReadAll(r)
}

// Read fills the ranges in parallel, fetching only the chunks that they touch, each
// once. After an error their contents are unspecified.
func (f *StoredFile) Read(ctx context.Context, ranges ...Range) error {
	for _, r := range ranges {
		if r.Offset < 0 || r.Offset > f.Size()-int64(len(r.Data)) {
			return incompatiblef("%q has %d bytes, too few to read %d at offset %d", f.Name(), f.Size(), len(r.Data), r.Offset)
		}
	}
	spans := f.plan(ranges)
	return inParallel(ctx, parallelReads, len(spans), func(ctx context.Context, i int) error {
		if err := f.checkpoint.readers.Acquire(ctx, 1); err != nil {
			return err
		}
		defer f.checkpoint.readers.Release(1)
		// The manifest's checksums vouch for a cached copy, and the store makes up
		// for a bad one.
		if name, ok := f.checkpoint.cached[spans[i].object.UUID]; ok {
			if f.readSpan(ctx, f.checkpoint.cache, name, spans[i]) == nil {
				return nil
			}
		}
		if err := f.checkSize(ctx); err != nil {
			return err
		}
		dir := f.checkpoint.dir
		if id := spans[i].object.UUID; id != f.checkpoint.manifest.UUID {
			dir = checkpointDir(f.checkpoint.manifest.numberOf(id))
		}
		return f.readSpan(ctx, f.checkpoint.store.FS, dir, spans[i])
	})
}

// A span is chunks that lie side by side in one stored object.
type span struct {
	object         objectRef
	offset, length int64
	chunks         []wantedChunk
}

type wantedChunk struct {
	index        int64
	storedLength int64
	ranges       []Range // the parts of it that are wanted
}

func (f *StoredFile) plan(ranges []Range) []span {
	chunkSize, own := f.record.ChunkSize, f.checkpoint.manifest.UUID
	cut := make([]Range, 0, len(ranges))
	for _, r := range ranges {
		for len(r.Data) > 0 {
			n := min(int64(len(r.Data)), chunkSize-r.Offset%chunkSize)
			cut = append(cut, Range{r.Offset, r.Data[:n]})
			r = Range{r.Offset + n, r.Data[n:]}
		}
	}
	if len(cut) == 0 {
		return []span{{object: objectRef{own, f.record.Path}}} // even an empty file must be there
	}
	slices.SortFunc(cut, func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) })

	var spans []span
	for len(cut) > 0 {
		index, count := cut[0].Offset/chunkSize, 1
		for count < len(cut) && cut[count].Offset < (index+1)*chunkSize {
			count++
		}
		object, piece := f.record.locate(own, index)
		if n := len(spans) - 1; n < 0 || spans[n].object != object ||
			spans[n].offset+spans[n].length != piece.offset || spans[n].length >= maxSpanBytes {
			spans = append(spans, span{object: object, offset: piece.offset})
		}
		s := &spans[len(spans)-1]
		s.length += piece.length
		s.chunks = append(s.chunks, wantedChunk{index, piece.length, cut[:count]})
		cut = cut[count:]
	}
	return spans
}

// checkSize notices what checksums cannot: a missing empty file, or added bytes.
func (f *StoredFile) checkSize(ctx context.Context) error {
	if f.sizeChecked.Load() {
		return nil
	}
	name := path.Join(f.checkpoint.dir, f.record.Path)
	err := f.checkpoint.store.checkSize(ctx, name, f.record.Size)
	f.sizeChecked.Store(err == nil)
	return err
}

// checkSize takes a negative size to mean any.
func (s Store) checkSize(ctx context.Context, name string, size int64) error {
	entry, err := s.FS.Stat(ctx, name)
	switch {
	case errors.Is(err, fs.ErrNotExist) || err == nil && entry.IsDir:
		return corruptf("%s is missing", name)
	case err == nil && size >= 0 && entry.Size != size:
		return corruptf("%s has %d bytes instead of %d", name, entry.Size, size)
	}
	return err
}

func (f *StoredFile) readSpan(ctx context.Context, fsys fs.FS, dir string, s span) error {
	if len(s.chunks) == 0 {
		return nil
	}
	name := path.Join(dir, s.object.Path)
	r, err := fsys.Open(ctx, name, s.offset, s.length)
	if err == nil {
		defer r.Close()
		var blocks lazyBlocks
		defer blocks.release()
		for i := 0; i < len(s.chunks) && err == nil; i++ {
			err = f.readChunk(r, s.chunks[i], &blocks)
		}
	}
	var wrong wrongBytes
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return corruptf("%s is missing", name)
	case errors.As(err, &wrong):
		return corruptf("%s: %v", name, wrong)
	case errors.Is(err, syscall.EBADMSG):
		return corruptf("%s: %v", name, err)
	}
	return fmt.Errorf("read %s: %w", name, err)
}

// wrongBytes is damage found in bytes that arrived without trouble.
type wrongBytes string

func (w wrongBytes) Error() string { return string(w) }

func (f *StoredFile) readChunk(r io.Reader, c wantedChunk, blocks *lazyBlocks) error {
	start, length := c.index*f.record.ChunkSize, f.record.chunkLength(c.index)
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
	for rest := stored; len(rest) > 0; {
		n, err := r.Read(rest)
		if rest = rest[n:]; len(rest) > 0 && err == io.EOF {
			return wrongBytes("it is cut short")
		} else if len(rest) > 0 && err != nil {
			return err
		}
	}
	if c.storedLength != length && codec.Decode(chunk, stored) != nil || checksumOf(chunk) != f.record.content().checksum(c.index) {
		return wrongBytes(fmt.Sprintf("checksum mismatch in bytes %d to %d", start, start+length))
	}
	for _, r := range copies {
		copy(r.Data, chunk[r.Offset-start:r.end()-start])
	}
	f.checkpoint.progress.advance(length)
	return nil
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

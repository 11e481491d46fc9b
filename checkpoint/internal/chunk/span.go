package chunk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// A request reads at least one span, which is long enough to hide the round trips.
const maxSpanBytes = 16 << 20

// A span is chunks that lie side by side in one stored object.
type span struct {
	object         format.Object
	offset, length int64
	chunks         []wantedChunk
}

func (s span) isFollowedBy(object format.Object, offset int64) bool {
	return s.object == object && s.offset+s.length == offset
}

type wantedChunk struct {
	index        int64
	storedLength int64
	ranges       []Range // the parts of it that are wanted
}

func (f *File) planSpans(ranges []Range) []span {
	chunkSize, own := f.record.ChunkSize, f.home.UUID
	cut := cutAtChunks(ranges, chunkSize)
	if len(cut) == 0 {
		return []span{{object: format.Object{UUID: own, Path: f.record.Path}}} // even an empty file must be there
	}

	var spans []span
	for len(cut) > 0 {
		index, count := cut[0].Offset/chunkSize, 1
		for count < len(cut) && cut[count].Offset < (index+1)*chunkSize {
			count++
		}
		object, piece := f.record.Locate(own, index)
		if n := len(spans) - 1; n < 0 || !spans[n].isFollowedBy(object, piece.Offset) || spans[n].length >= maxSpanBytes {
			spans = append(spans, span{object: object, offset: piece.Offset})
		}
		s := &spans[len(spans)-1]
		s.length += piece.Length
		s.chunks = append(s.chunks, wantedChunk{index, piece.Length, cut[:count]})
		cut = cut[count:]
	}
	return spans
}

// cutAtChunks returns the ranges in file order, cut so that none crosses into another chunk.
func cutAtChunks(ranges []Range, chunkSize int64) []Range {
	cut := make([]Range, 0, len(ranges))
	for _, r := range ranges {
		for len(r.Data) > 0 {
			n := min(int64(len(r.Data)), chunkSize-r.Offset%chunkSize)
			cut = append(cut, Range{r.Offset, r.Data[:n]})
			r = Range{r.Offset + n, r.Data[n:]}
		}
	}
	slices.SortFunc(cut, func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) })
	return cut
}

func (f *File) readSpans(ctx context.Context, open Shortcut, folder Folder, spans request) error {
	if len(spans[0].chunks) == 0 {
		return nil
	}
	name := path.Join(folder.Dir, spans[0].object.Path)
	r, err := open(ctx, folder.FS, name, spans[0].offset, spans.length())
	if err == nil {
		defer r.Close()
	}
	for i := 0; i < len(spans) && err == nil; i++ {
		if err = f.readChunks(r, spans[i].chunks); err == nil {
			wait.NoteProgress(ctx)
		}
	}
	var wrong wrongBytes
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return format.Corruptf("%s is missing", name)
	case errors.As(err, &wrong):
		return format.Corruptf("%s: %v", name, wrong)
	case errors.Is(err, syscall.EBADMSG):
		return format.Corruptf("%s: %v", name, err)
	}
	return fmt.Errorf("read %s: %w", name, err)
}

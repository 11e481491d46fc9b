package disk

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"sync"
)

const (
	// blockBytes is what a disk reads in any case.
	blockBytes     = 4 << 10
	maxExtentBytes = 256 << 10
	positionBytes  = 8
	checksumBytes  = 4
	// minPageRecords bounds the room that wide rows leave unused.
	minPageRecords = 4
)

// A geometry places records of one size. A record is a position and a value. A page is what a
// lookup reads: whole records, and at its end a checksum. An extent is pages in a row.
type geometry struct {
	recordBytes, pageRecords, pageBytes, extentPages int
}

func geometryOf(valueBytes int) geometry {
	g := geometry{recordBytes: positionBytes + valueBytes}
	g.pageBytes = (minPageRecords*g.recordBytes + checksumBytes + blockBytes - 1) / blockBytes * blockBytes
	g.pageRecords = (g.pageBytes - checksumBytes) / g.recordBytes
	g.extentPages = max(1, maxExtentBytes/g.pageBytes)
	return g
}

func (g geometry) extentBytes() int { return g.extentPages * g.pageBytes }

func positionOf(record []byte) uint64 { return binary.LittleEndian.Uint64(record) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum includes the page's first position and its run, so that what an extent held
// earlier does not pass for it.
func checksum(page []byte, run uint32, first uint64) uint32 {
	return crc32.Update(run^uint32(first)^uint32(first>>32), castagnoli, page[:len(page)-checksumBytes])
}

// A file is the part of an os.File that a space uses.
type file interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
}

// A space is one file, handed out in extents. Those that are given back are used again before
// the file grows, which spares the system from finding new blocks and new pages.
type space struct {
	geometry
	file    file
	folder  Folder
	buffers sync.Pool

	mu   sync.Mutex
	end  int64
	free []int64
}

func (s *space) take() (offset int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.free) - 1; last >= 0 {
		offset, s.free = s.free[last], s.free[:last]
		return offset
	}
	offset, s.end = s.end, s.end+int64(s.extentBytes())
	return offset
}

func (s *space) giveBack(extents []int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range extents { // so that they are taken in the same order again
		s.free = append(s.free, extents[len(extents)-1-i])
	}
}

// borrowBuffer lends room for an extent, to be put back in buffers.
func (s *space) borrowBuffer() *[]byte {
	if buffer, ok := s.buffers.Get().(*[]byte); ok {
		return buffer
	}
	return new(make([]byte, s.extentBytes()))
}

// readPages fills pages, which lie within one extent, from a run's page first on.
func (s *space) readPages(r *run, first int, pages []byte) error {
	offset := r.extents[first/s.extentPages] + int64(first%s.extentPages*s.pageBytes)
	if _, err := s.file.ReadAt(pages, offset); err != nil {
		return s.folder.describe(err)
	}
	for i := range len(pages) / s.pageBytes {
		page := pages[i*s.pageBytes:][:s.pageBytes]
		if checksum(page, r.id, r.firsts[first+i]) != binary.LittleEndian.Uint32(page[s.pageBytes-checksumBytes:]) {
			return s.folder.describe(fmt.Errorf("checksum mismatch at byte %d", offset+int64(i*s.pageBytes)))
		}
	}
	return nil
}

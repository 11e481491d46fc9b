package disk

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// A run is records of one shard in the order of their positions. It never changes. Memory holds
// enough to find a record's page, so a lookup takes one read.
type run struct {
	*space
	id      uint32
	records int
	extents []int64
	firsts  []uint64 // the first position of each page
	last    uint64
	// filter has a Bloom filter for each page, or is nil if there is no memory for that.
	filter atomic.Pointer[[]uint64]
	users  atomic.Int32
}

func (r *run) release() {
	usersLeft := r.users.Add(-1)
	if usersLeft == 0 {
		r.giveBack(r.extents)
	}
}

func (r *run) filterBytes() int64 {
	if filter := r.filter.Load(); filter != nil {
		return 8 * int64(len(*filter))
	}
	return 0
}

// filterWords is the length of one page's filter. Ten bits a record let one absent key in fifty through.
func (g geometry) filterWords() int { return (10*g.pageRecords + 63) / 64 }

// filterBits returns the word of a page's filter that stands for a position, and its bits there.
func (g geometry) filterBits(position uint64) (word int, mask uint64) {
	hash := rowrule.Mix(position)
	at, _ := bits.Mul64(hash, uint64(g.filterWords()))
	return int(at), 1<<(hash&63) | 1<<(hash>>6&63) | 1<<(hash>>12&63) | 1<<(hash>>18&63) | 1<<(hash>>24&63)
}

// pageOf returns the only page that may hold a position, or -1.
func (r *run) pageOf(position uint64) int {
	if position < r.firsts[0] || position > r.last {
		return -1
	}
	page, isFirst := slices.BinarySearch(r.firsts, position)
	if !isFirst {
		page--
	}
	if filter := r.filter.Load(); filter != nil {
		word, mask := r.filterBits(position)
		if (*filter)[page*r.filterWords()+word]&mask != mask {
			return -1
		}
	}
	return page
}

// recordsIn returns the part of a page's bytes that holds records.
func (r *run) recordsIn(page int, data []byte) []byte {
	return data[:min(r.pageRecords, r.records-page*r.pageRecords)*r.recordBytes]
}

// A pageReader looks positions up, and keeps the page that it read last.
type pageReader struct {
	data []byte
	run  *run
	page int
}

// find returns nil if the run has no such value.
func (p *pageReader) find(r *run, position uint64) (value []byte, _ error) {
	page := r.pageOf(position)
	if page < 0 {
		return nil, nil
	}
	if p.run != r || p.page != page {
		p.data, p.run = slices.Grow(p.data[:0], r.pageBytes)[:r.pageBytes], nil
		if err := r.readPages(r, page, p.data); err != nil {
			return nil, err
		}
		p.run, p.page = r, page
	}
	records := r.recordsIn(page, p.data)
	i := sort.Search(len(records)/r.recordBytes, func(i int) bool { return positionOf(records[i*r.recordBytes:]) >= position })
	if rest := records[i*r.recordBytes:]; len(rest) > 0 && positionOf(rest) == position {
		return rest[positionBytes:r.recordBytes], nil
	}
	return nil, nil
}

// A runWriter makes a run, an extent at a time.
type runWriter struct {
	*run
	buffer *[]byte
	pages  int // of buffer that are in use
	inPage int // the records in the last of those
	words  []uint64
}

// newRunWriter returns a writer whose run has one user. It must be finished or abandoned.
// records is a guess at how many it will get.
func newRunWriter(s *space, id uint32, records int) *runWriter {
	w := &runWriter{run: &run{space: s, id: id}, buffer: s.borrowBuffer(), inPage: s.pageRecords}
	pages := records/s.pageRecords + 1
	w.firsts, w.words = make([]uint64, 0, pages), make([]uint64, 0, pages*s.filterWords())
	w.users.Store(1)
	return w
}

func (w *runWriter) add(position uint64, value []byte) error {
	if len(value) != w.recordBytes-positionBytes || w.records > 0 && position <= w.last {
		return fmt.Errorf("a value of %d bytes at %d cannot follow one of %d at %d", len(value), position, w.recordBytes-positionBytes, w.last)
	}
	if w.inPage == w.pageRecords {
		if w.pages == w.extentPages {
			if err := w.flush(); err != nil {
				return err
			}
		}
		w.pages, w.inPage = w.pages+1, 0
		w.firsts, w.words = append(w.firsts, position), append(w.words, make([]uint64, w.filterWords())...)
	}
	record := (*w.buffer)[(w.pages-1)*w.pageBytes+w.inPage*w.recordBytes:]
	binary.LittleEndian.PutUint64(record, position)
	copy(record[positionBytes:], value)
	word, mask := w.filterBits(position)
	w.words[len(w.words)-w.filterWords()+word] |= mask
	w.inPage, w.records, w.last = w.inPage+1, w.records+1, position
	return nil
}

func (w *runWriter) flush() error {
	for i, first := range w.firsts[len(w.firsts)-w.pages:] {
		page := (*w.buffer)[i*w.pageBytes:][:w.pageBytes]
		binary.LittleEndian.PutUint32(page[w.pageBytes-checksumBytes:], checksum(page, w.id, first))
	}
	offset, size := w.take(), w.pages*w.pageBytes
	w.extents, w.pages = append(w.extents, offset), 0
	_, err := w.file.WriteAt((*w.buffer)[:size], offset)
	return w.folder.describe(err)
}

// finish needs at least one record. After an error the run is gone.
func (w *runWriter) finish() (*run, error) {
	if err := w.flush(); err != nil {
		w.abandon()
		return nil, err
	}
	w.buffers.Put(w.buffer)
	w.firsts = withoutRoom(w.firsts)
	w.filter.Store(new(withoutRoom(w.words)))
	return w.run, nil
}

func withoutRoom(words []uint64) []uint64 {
	if cap(words) > len(words)+len(words)/8 {
		return slices.Clone(words)
	}
	return words
}

func (w *runWriter) abandon() {
	w.buffers.Put(w.buffer)
	w.release()
}

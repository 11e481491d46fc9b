package disk

import "slices"

// A cursor reads a run from start to end, an extent at a time.
type cursor struct {
	*run
	buffer   *[]byte
	nextPage int
	rest     []byte // the current page's records, from the current one on
}

// turnPage leaves rest empty at the end of the run.
func (c *cursor) turnPage() error {
	if c.nextPage == len(c.firsts) {
		return nil
	}
	inExtent := c.nextPage % c.extentPages
	if inExtent == 0 {
		pages := min(c.extentPages, len(c.firsts)-c.nextPage)
		if err := c.readPages(c.run, c.nextPage, (*c.buffer)[:pages*c.pageBytes]); err != nil {
			return err
		}
	}
	c.rest = c.recordsIn(c.nextPage, (*c.buffer)[inExtent*c.pageBytes:])
	c.nextPage++
	return nil
}

// merge calls fn with each position's newest value, in order. The runs are oldest first.
func merge(runs []*run, fn func(position uint64, value []byte) error) error {
	cursors := make([]cursor, len(runs))
	heads := make([]uint64, len(runs)) // the position that each cursor is at
	for i, r := range runs {
		cursors[i] = cursor{run: r, buffer: r.borrowBuffer()}
		defer r.buffers.Put(cursors[i].buffer)
		if err := cursors[i].turnPage(); err != nil {
			return err
		}
		heads[i] = r.firsts[0]
	}
	for isFirst, previous := true, uint64(0); len(cursors) > 0; isFirst = false {
		i, position := newestOfLeast(heads)
		c := &cursors[i]
		if position != previous || isFirst {
			if err := fn(position, c.rest[positionBytes:c.recordBytes]); err != nil {
				return err
			}
		}
		previous, c.rest = position, c.rest[c.recordBytes:]
		if len(c.rest) == 0 {
			if err := c.turnPage(); err != nil {
				return err
			}
		}
		if len(c.rest) == 0 {
			cursors, heads = slices.Delete(cursors, i, i+1), slices.Delete(heads, i, i+1)
		} else {
			heads[i] = positionOf(c.rest)
		}
	}
	return nil
}

// newestOfLeast looks at every head. There are few, and the loop compiles without a branch on them.
func newestOfLeast(heads []uint64) (at int, least uint64) {
	least = heads[0]
	for i, head := range heads {
		if head <= least {
			at, least = i, head
		}
	}
	return at, least
}

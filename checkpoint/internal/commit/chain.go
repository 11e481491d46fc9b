package commit

import (
	"maps"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A Chain is a full checkpoint and those that build on it.
type Chain struct {
	mu    sync.Mutex
	ended bool
	links map[int64]link // those that are committed, by number
	// rechecks counts the saves that have read back what they build on.
	rechecks int
}

type link struct {
	storedBytes int64
	ancestors   []int64
	receipt     *format.Manifest // this rank's shares
}

// A chain that holds less than this is not worth ending.
const smallChainBytes = 64 << 10

// End makes the next save full.
func (c *Chain) End() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
}

// HasEnded reports whether the next save must be full.
func (c *Chain) HasEnded() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ended
}

// add records a commit, and ends the chain once keeping its next checkpoint would take
// more than twice the room of a full one. It goes by the sizes of whole checkpoints,
// so that all ranks decide alike.
func (c *Chain) add(info format.Summary, receipt *format.Manifest, isDelta bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.links == nil {
		c.links = map[int64]link{}
	}
	c.links[info.Number] = link{info.StoredBytes, info.Ancestors, receipt}
	held, largest, known := c.measure(info.Number)
	if isDelta {
		held += info.StoredBytes // the next delta keeps this one, and may be as large
	}
	if known && held > max(2*largest, smallChainBytes) {
		c.ended = true
	}
}

// measure returns the bytes that keeping checkpoint n holds on to, and the most that
// one link among those has. They are not known if the chain began with another writer.
func (c *Chain) measure(n int64) (held, largest int64, known bool) {
	links, known := c.linksNeededBy(n)
	for _, l := range links {
		held, largest = held+l.storedBytes, max(largest, l.storedBytes)
	}
	return held, largest, known
}

// linksNeededBy returns the numbers and what they build on, and whether the chain knows all of that.
func (c *Chain) linksNeededBy(numbers ...int64) (links []link, known bool) {
	needed := map[int64]bool{}
	for _, n := range numbers {
		needed[n] = true
	}
	for _, number := range slices.Backward(slices.Sorted(maps.Keys(c.links))) {
		if !needed[number] {
			continue
		}
		delete(needed, number)
		links = append(links, c.links[number])
		for _, ancestor := range c.links[number].ancestors {
			needed[ancestor] = true
		}
	}
	return links, len(needed) == 0
}

// StoredReceipts returns this rank's shares of the committed links among numbers, and of their bases.
func (c *Chain) StoredReceipts(numbers []int64) (receipts []*format.Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	links, _ := c.linksNeededBy(numbers...)
	for _, l := range links {
		receipts = append(receipts, l.receipt)
	}
	return receipts
}

// receiptOf returns this rank's shares of a committed link, or nil.
func (c *Chain) receiptOf(n int64) *format.Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.links[n].receipt
}

func (c *Chain) countRechecks() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rechecks
}

func (c *Chain) addRecheck() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rechecks++
}

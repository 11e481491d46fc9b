package tiered

import "sync/atomic"

// Cold is a map on disk from positions to values of one size. It is safe for concurrent use.
type Cold interface {
	Reader
	// Write stores all that fill puts, in rising order of position, or else nothing. fill may itself write.
	Write(fill func(put Put) error) error
	// Snapshot returns the values as they are now. It is closed before the Cold is.
	Snapshot() Reader
}

// Put adds one value to a Write. It does not keep the slice.
type Put func(position uint64, value []byte) error

// A Reader gives values that are valid only during the callback.
type Reader interface {
	// Get calls fn for those of the rising positions that have a value.
	Get(positions []uint64, fn func(i int, value []byte) error) error
	// Scan calls fn for each value whose position is in a shard, in order.
	Scan(shard int, fn func(position uint64, value []byte) error) error
	// Close of a Cold deletes its files.
	Close()
}

// An Opener returns an empty Cold that may use this much memory.
type Opener func(cacheBytes int64) (Cold, error)

// A sharedCold is closed by the last of its store and the store's views.
type sharedCold struct {
	Cold
	views atomic.Int32
}

func (c *sharedCold) release() {
	usersLeft := c.views.Add(-1) + 1
	if usersLeft == 0 {
		c.Close()
	}
}

// noRows stands in for a Cold until there is something to write.
type noRows struct{ Cold }

func (noRows) Get([]uint64, func(int, []byte) error) error { return nil }
func (noRows) Scan(int, func(uint64, []byte) error) error  { return nil }
func (noRows) Snapshot() Reader                            { return noRows{} }
func (noRows) Close()                                      {}

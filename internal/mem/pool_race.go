//go:build race

package mem

import (
	"sync"
	"sync/atomic"
)

// A Pool holds large values for reuse.
//
// Under the race detector a sync.Pool drops one in four of them, and making new ones would
// take most of a test's time. So this one puts in several tickets for each value. The first
// that comes out gets the value, and the others are void.
type Pool struct {
	New     func() any
	tickets sync.Pool
}

type ticket struct {
	value  any
	isUsed atomic.Bool
}

// Put offers value to later calls of Get.
func (p *Pool) Put(value any) {
	t := &ticket{value: value}
	for range 5 {
		p.tickets.Put(t)
	}
}

// Get returns a value that was put, or else a new one.
func (p *Pool) Get() any {
	for {
		t, ok := p.tickets.Get().(*ticket)
		if !ok {
			return p.New()
		}
		if t.isUsed.CompareAndSwap(false, true) {
			return t.value
		}
	}
}

package rpc

import (
	"math/bits"
	"sync"

	"google.golang.org/grpc/mem"
)

// Buffers lends memory with arbitrary contents, in powers of two. gRPC's own pool
// zeroes a whole megabyte for any message above 32 KiB, which costs a pull as much
// as its lookups.
var Buffers mem.BufferPool = new(pool)

type pool [bits.UintSize]sync.Pool

func (p *pool) Get(length int) *[]byte {
	class := bits.Len(uint(max(length, 1) - 1))
	b, ok := p[class].Get().(*[]byte)
	if !ok {
		b = new(make([]byte, 1<<class))
	}
	*b = (*b)[:length]
	return b
}

func (p *pool) Put(b *[]byte) {
	if size := uint(cap(*b)); bits.OnesCount(size) == 1 {
		p[bits.TrailingZeros(size)].Put(b)
	}
}

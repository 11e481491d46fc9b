// Package faultproxy puts a bad network between a test and its server. Proxies
// listen on loopback and stop with the test.
package faultproxy

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Link describes the network. The zero value is perfect.
type Link struct {
	// RoundTrip is added to every exchange, half each way. By itself it does not
	// limit throughput.
	RoundTrip time.Duration
	// BytesPerSecond, if positive, is shared by all connections, in each direction.
	BytesPerSecond int64
}

// A TCP proxy forwards connections over a Link, and breaks them on demand.
type TCP struct {
	listener   net.Listener
	target     string
	link       Link
	up, down   pacer
	cutAfter   atomic.Int64 // bytes until the next cut, if positive
	dropReply  atomic.Bool
	stall      atomic.Bool
	refuse     atomic.Bool
	goroutines sync.WaitGroup

	mu     sync.Mutex
	ctx    context.Context // of the current connections
	cancel context.CancelFunc
}

// NewTCP starts a proxy to target, a host:port.
func NewTCP(t testing.TB, target string, link Link) *TCP {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &TCP{listener: listener, target: target, link: link}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	var accepting sync.WaitGroup
	accepting.Go(p.accept)
	t.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		p.Cut()
		p.goroutines.Wait()
	})
	return p
}

// Addr is the host:port to connect to.
func (p *TCP) Addr() string { return p.listener.Addr().String() }

// Cut breaks every open connection.
func (p *TCP) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancel()
	p.ctx, p.cancel = context.WithCancel(context.Background())
}

// CutAfter calls Cut once another n bytes have passed, either way.
func (p *TCP) CutAfter(n int64) { p.cutAfter.Store(n) }

// CutPending reports whether the cut of CutAfter is still to come.
func (p *TCP) CutPending() bool { return p.cutAfter.Load() > 0 }

// DropReply breaks the next connection on which the server speaks, unheard.
func (p *TCP) DropReply() { p.dropReply.Store(true) }

// SetSilent makes the server's bytes vanish while connections stay open.
func (p *TCP) SetSilent(silent bool) { p.stall.Store(silent) }

// SetDown starts or ends an outage, in which every connection breaks at once.
func (p *TCP) SetDown(down bool) {
	p.refuse.Store(down)
	if down {
		p.Cut()
	}
}

func (p *TCP) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.mu.Lock()
		ctx := p.ctx
		p.mu.Unlock()
		p.goroutines.Go(func() { p.serve(ctx, client) })
	}
}

func (p *TCP) serve(ctx context.Context, client net.Conn) {
	defer client.Close()
	if p.refuse.Load() {
		return
	}
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.target)
	if err != nil {
		return
	}
	ctx, cut := context.WithCancel(ctx)
	defer cut()
	context.AfterFunc(ctx, func() { _, _ = client.Close(), server.Close() })

	var directions sync.WaitGroup
	directions.Go(func() { p.forward(ctx, cut, client, server, &p.up) })
	directions.Go(func() { p.forward(ctx, cut, server, client, &p.down) })
	directions.Wait()
}

const (
	packetSize = 128 << 10
	// packetsInFlight lets one connection carry 1.6 GB/s over a 20 ms round trip.
	packetsInFlight = 128
)

var packetBuffers = sync.Pool{New: func() any { return new([packetSize]byte) }}

type packet struct {
	buffer  *[packetSize]byte
	size    int
	arrival time.Time
}

// forward keeps reading while earlier packets wait for their time of arrival.
func (p *TCP) forward(ctx context.Context, cut func(), from, to net.Conn, pace *pacer) {
	wire := make(chan packet, packetsInFlight)
	var delivering sync.WaitGroup
	delivering.Go(func() {
		for pk := range wire {
			// Counting on delivery keeps the cut from overtaking the bytes before it.
			if ctx.Err() == nil && p.CutPending() {
				bytesLeft := p.cutAfter.Add(-int64(pk.size))
				if bytesLeft <= 0 {
					p.Cut()
				}
			}
			if ctx.Err() == nil {
				time.Sleep(time.Until(pk.arrival))
				if _, err := to.Write(pk.buffer[:pk.size]); err != nil {
					cut()
				}
			}
			packetBuffers.Put(pk.buffer)
		}
		_ = to.(*net.TCPConn).CloseWrite()
	})
	defer delivering.Wait()
	defer close(wire)

	isReply := pace == &p.down
	for {
		buffer := packetBuffers.Get().(*[packetSize]byte)
		n, err := from.Read(buffer[:])
		if err != nil {
			return
		}
		if isReply {
			drop := p.dropReply.Swap(false)
			if drop {
				cut()
				return
			}
		}
		if !isReply || !p.stall.Load() {
			wire <- packet{buffer, n, pace.departure(n, p.link.BytesPerSecond).Add(p.link.RoundTrip / 2)}
		}
	}
}

// A pacer is one direction of a link, which carries one packet at a time.
type pacer struct {
	mu   sync.Mutex
	free time.Time
}

// departure books the link for size bytes, and returns when they will have left.
func (p *pacer) departure(size int, bytesPerSecond int64) time.Time {
	now := time.Now()
	if bytesPerSecond <= 0 {
		return now
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.free.Before(now) {
		p.free = now
	}
	p.free = p.free.Add(time.Duration(size) * time.Second / time.Duration(bytesPerSecond))
	return p.free
}

package blob

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

// idleConnections covers a saver's reads and parts, so none is set up twice.
const idleConnections = 64

// tuneTransport makes t keep enough connections, and give up on a silent server.
func tuneTransport(t *http.Transport, timeout time.Duration) {
	t.MaxIdleConnsPerHost = idleConnections
	dial := t.DialContext
	t.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return watchedConn{conn, timeout}, nil
	}
}

// A watchedConn fails once nothing has moved, either way, for a while. The SDKs
// would wait for a silent server for ever.
type watchedConn struct {
	net.Conn
	timeout time.Duration
}

func (c watchedConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout)) // fails only if Read will
	return c.Conn.Read(p)
}

func (c watchedConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout))
	return c.Conn.Write(p)
}

// sendBuffers are eight times as large as net/http's, and still fit the processor's cache.
var sendBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// ReadFrom sends a request's body in few system calls.
func (c watchedConn) ReadFrom(body io.Reader) (int64, error) {
	buffer := sendBuffers.Get().(*[256 << 10]byte)
	defer sendBuffers.Put(buffer)
	return io.CopyBuffer(struct{ io.Writer }{c}, body, buffer[:])
}

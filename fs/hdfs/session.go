package hdfs

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"
)

// A session is one client with all its sockets, used by one operation at a time.
//
// The client cannot be cancelled, makes one NameNode call at a time, and shuns a
// NameNode for five seconds after any error. With a session each, operations run
// in parallel, are cancelled by closing their own sockets, and start afresh
// after a failure.
type session struct {
	pool     *pool
	client   *gohdfs.Client
	calls    namenodeConn // the client's connection
	defaults gohdfs.ServerDefaults
	packet   packet        // for one new file after another
	received *bufio.Reader // for one DataNode connection after another; they never overlap

	ctx       context.Context // ending it closes every socket
	cancel    context.CancelCauseFunc
	closeOnce sync.Once

	caller context.Context // of the operation that has borrowed the session
	unbind func() bool
	expiry *time.Timer // runs while the session is idle

	namenode      atomic.Value // the address dialled last
	spoiled       atomic.Bool  // not to be lent again
	networkFailed atomic.Bool
}

func newSession(p *pool) *session {
	s := &session{pool: p}
	s.ctx, s.cancel = context.WithCancelCause(p.ctx)
	return s
}

// connect finds the active one among namenodes.
func (s *session) connect(namenodes []string) (err error) {
	options := s.pool.settings.client
	options.Addresses = namenodes
	options.NamenodeDialFunc = s.dialNamenode
	options.DatanodeDialFunc = s.dialDatanode
	if kerberos := s.pool.settings.kerberos; kerberos != nil {
		options.KerberosClient, err = kerberos.login()
		if err != nil {
			return loginError{err}
		}
	}
	s.client, err = gohdfs.NewClient(options)
	if err != nil {
		return err
	}
	s.calls, err = namenodeOf(s.client)
	if err != nil {
		return err
	}
	// The client passes over a standby by itself, but leaves a silent NameNode
	// only on the next call.
	for range namenodes {
		s.defaults, err = s.client.ServerDefaults()
		if err == nil {
			s.spoiled.Store(false)
			s.networkFailed.Store(false)
			return setKeyServer(s.client, s.keyServerTransport(), s.pool.settings.keyServer)
		}
		if remoteException(err) != nil {
			break
		}
	}
	return err
}

// bind makes the session's calls fail once ctx ends.
func (s *session) bind(ctx context.Context) {
	s.caller = ctx
	s.unbind = context.AfterFunc(ctx, func() { s.cancel(ctx.Err()) })
}

// release hands the session back to its pool.
func (s *session) release() {
	unboundInTime := s.unbind()
	if !unboundInTime {
		s.spoil()
	}
	s.caller = nil
	s.pool.put(s)
}

func (s *session) spoil() { s.spoiled.Store(true) }

// interrupted returns why the session may not go on, or nil.
func (s *session) interrupted() error {
	if err := s.caller.Err(); err != nil {
		return err
	}
	return context.Cause(s.ctx)
}

// close may be called twice, unlike the client's Close.
func (s *session) close() {
	s.closeOnce.Do(func() {
		s.spoil()
		s.cancel(net.ErrClosed)
		if s.client != nil {
			_ = s.client.Close() // its socket is closed already
		}
	})
}

func (s *session) dialDatanode(_ context.Context, network, address string) (net.Conn, error) {
	c, err := s.dial(network, address, s.pool.settings.timeout, func() {})
	if err != nil {
		return nil, err
	}
	if s.received == nil {
		s.received = bufio.NewReaderSize(c, readBufferSize)
	}
	s.received.Reset(c)
	return bufferedConn{c, s.received}, nil
}

func (s *session) dialNamenode(_ context.Context, network, address string) (net.Conn, error) {
	s.namenode.Store(address)
	// A live client hangs up only on a NameNode that has failed or is standing by.
	return s.dial(network, address, s.pool.settings.timeout, func() {
		if s.ctx.Err() == nil {
			s.spoil()
			s.pool.demote(address)
		}
	})
}

// dial calls done if it fails, or else when the client closes the connection.
func (s *session) dial(network, address string, timeout time.Duration, done func()) (net.Conn, error) {
	socket, err := s.pool.settings.dial(s.ctx, network, address)
	if err != nil {
		s.networkFailed.Store(true)
		done()
		return nil, err
	}
	stop := context.AfterFunc(s.ctx, func() { _ = socket.Close() })
	return &conn{Conn: socket, session: s, timeout: timeout, closed: func() { stop(); done() }}, nil
}

// A conn is a socket on which every read and write, handshakes included, times out.
type conn struct {
	net.Conn
	session *session
	timeout time.Duration
	closed  func()
}

func (c *conn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(c.timeout)); err != nil {
		return 0, err
	}
	n, err := c.Conn.Read(p)
	return n, c.note(err)
}

func (c *conn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(c.timeout)); err != nil {
		return 0, err
	}
	n, err := c.Conn.Write(p)
	return n, c.note(err)
}

func (c *conn) Close() error {
	c.closed()
	return c.Conn.Close()
}

// note records a failure. Every message has a known length, so a hang-up is
// never a proper end; the client would pass io.EOF on as the end of the file.
func (c *conn) note(err error) error {
	if err == nil {
		return nil
	}
	c.session.networkFailed.Store(true)
	c.session.spoil() // the client may leak this socket
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
		return errHungUp
	}
	return err
}

// readBufferSize holds a packet's header and checksums, which would otherwise cost the
// client three system calls. Most of its data goes straight to the caller.
const readBufferSize = 2 << 10

type bufferedConn struct {
	net.Conn
	buffered *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.buffered.Read(p) }

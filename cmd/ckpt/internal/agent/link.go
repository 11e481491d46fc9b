package agent

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A link is the agent's end of the socket pair. It has no address, so no other
// process can connect to it.
type link struct {
	conn *net.UnixConn
	// requests is closed after the last one. readErr then says why, if the trainer
	// did not simply leave.
	requests chan *request
	readErr  error
	// ended is closed once no more requests will be added.
	ended chan struct{}

	replies          chan reply
	closing, written chan struct{}
}

// connect greets the trainer with the protocol's version and the shared memory.
func connect(socket, memory *os.File) (*link, error) {
	anyConn, err := net.FileConn(socket)
	conn, ok := anyConn.(*net.UnixConn)
	if err != nil || !ok {
		return nil, errors.New("the agent is started by the Python package, with a socket as its standard input")
	}
	if _, _, err := conn.WriteMsgUnix([]byte{protocolVersion}, unix.UnixRights(int(memory.Fd())), nil); err != nil {
		conn.Close()
		return nil, fmt.Errorf("greet the trainer: %w", err)
	}
	const queued = 64
	l := &link{
		conn: conn, requests: make(chan *request, queued), ended: make(chan struct{}),
		replies: make(chan reply, queued), closing: make(chan struct{}), written: make(chan struct{}),
	}
	go l.readRequests()
	go l.writeReplies()
	return l, nil
}

func (l *link) readRequests() {
	defer close(l.requests)
	defer close(l.ended)
	for {
		r, err := readRequest(l.conn)
		if errors.As(err, new(usageError)) {
			l.readErr = err
			l.replies <- reply{Failure: newFailure(err)}
		}
		if err != nil {
			return
		}
		l.requests <- r
	}
}

// writeReplies overlooks failed writes: a trainer that has gone needs no answer.
func (l *link) writeReplies() {
	defer close(l.written)
	for {
		select {
		case r := <-l.replies:
			_ = writeReply(l.conn, r)
		case <-l.closing:
			for len(l.replies) > 0 {
				_ = writeReply(l.conn, <-l.replies)
			}
			return
		}
	}
}

func (l *link) reply(to *request, r reply, err error) {
	r.ID, r.Failure = to.ID, newFailure(err)
	l.replies <- r
}

// notify reports whether it could queue a notice. It never waits, since the trainer
// reads only while it is in a call.
func (l *link) notify(notice reply) bool {
	select {
	case l.replies <- notice:
		return true
	default:
		return false
	}
}

// hangUp ends the requests after those that have been sent already.
func (l *link) hangUp() {
	_ = l.conn.CloseRead()
	_ = l.conn.SetWriteDeadline(time.Now())
}

func (l *link) close() {
	_ = l.conn.SetWriteDeadline(time.Now().Add(time.Second))
	close(l.closing)
	<-l.written
	l.conn.Close()
}

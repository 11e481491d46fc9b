package wire

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Link is the host's end of a connection.
type Link struct {
	conn *net.UnixConn
	// requests is closed after the last one. readErr then says why, if the client
	// did not simply leave.
	requests chan *Request
	readErr  error
	ended    chan struct{}

	// unanswered is the ID of the request that Reply answers.
	unanswered    int64
	wantsProgress atomic.Bool
	onDeadline    atomic.Pointer[func(grace time.Duration)]
	onFilled      atomic.Pointer[func(Filled)]

	replies          chan reply
	closing, written chan struct{}
}

// Greet sends the client the protocol's version and the buffer's file. The Link owns conn.
func Greet(conn *net.UnixConn, buffer *os.File) *Link {
	if _, _, err := conn.WriteMsgUnix([]byte{version}, unix.UnixRights(int(buffer.Fd())), nil); err != nil {
		conn.Close() // the client has gone, or now finds that the host has
	}
	const queued = 64
	l := &Link{
		conn: conn, requests: make(chan *Request, queued), ended: make(chan struct{}),
		replies: make(chan reply, queued), closing: make(chan struct{}), written: make(chan struct{}),
	}
	go l.readRequests()
	go l.writeReplies()
	return l
}

func (l *Link) readRequests() {
	defer close(l.requests)
	defer close(l.ended)
	from := &fileReceiver{conn: l.conn, control: make([]byte, unix.CmsgSpace(4))}
	for {
		text, body, err := readFrame(from)
		if errors.As(err, new(usageError)) {
			l.readErr = err
			l.replies <- reply{Failure: NewFailure(err)}
		}
		if err != nil {
			return
		}
		r := parseRequest(text, body)
		r.File, from.file = from.file, nil
		l.deliver(r)
	}
}

// deliver queues a request, unless it has no reply and takes effect at once.
func (l *Link) deliver(r *Request) {
	switch args := r.Args.(type) {
	case *Deadline:
		if set := l.onDeadline.Load(); set != nil {
			(*set)(args.Grace.Duration())
		}
	case *Filled:
		if note := l.onFilled.Load(); note != nil && r.malformed == nil {
			(*note)(*args)
		}
	default:
		l.requests <- r
	}
}

// OnFilled has note called for each Filled, even while another request is being served.
func (l *Link) OnFilled(note func(Filled)) { l.onFilled.Store(&note) }

// OnDeadline has set called for each Deadline, even while another request is being served.
func (l *Link) OnDeadline(set func(grace time.Duration)) { l.onDeadline.Store(&set) }

// A fileReceiver reads a socket, and keeps the last descriptor that came with the bytes.
type fileReceiver struct {
	conn    *net.UnixConn
	control []byte
	file    *os.File
}

func (f *fileReceiver) Read(p []byte) (int, error) {
	n, controlSize, _, _, err := f.conn.ReadMsgUnix(p, f.control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(f.control[:controlSize])
	for _, message := range messages {
		descriptors, _ := unix.ParseUnixRights(&message) // no other kind of message is of use
		for _, descriptor := range descriptors {
			f.file = os.NewFile(uintptr(descriptor), "the client's file")
		}
	}
	return n, err
}

// writeReplies overlooks failed writes: a client that has gone needs no answer.
func (l *Link) writeReplies() {
	defer close(l.written)
	for {
		select {
		case r := <-l.replies:
			_ = writeFrame(l.conn, r.body, r)
		case <-l.closing:
			for len(l.replies) > 0 {
				r := <-l.replies
				_ = writeFrame(l.conn, r.body, r)
			}
			return
		}
	}
}

// Receive returns the next request, or nil once the client has gone or stop, which may be
// nil, is closed. It answers malformed requests itself.
func (l *Link) Receive(stop <-chan struct{}) *Request {
	for {
		var r *Request
		select {
		case r = <-l.requests:
		case <-stop:
		}
		if r == nil {
			return nil
		}
		if r.malformed != nil {
			l.replies <- reply{ID: r.head.ID, Failure: NewFailure(r.malformed)}
			continue
		}
		l.unanswered = r.head.ID
		l.wantsProgress.Store(r.head.Progress)
		return r
	}
}

// Reply answers the request that was received last. A result may go with an error.
func (l *Link) Reply(result any, err error) {
	l.wantsProgress.Store(false)
	r := reply{ID: l.unanswered, Result: result, Failure: NewFailure(err)}
	if body, isBody := result.(Body); isBody {
		r.Result, r.body = nil, body
	}
	l.replies <- r
}

// Warn reports whether it could queue a warning for the client.
func (l *Link) Warn(text string) bool { return l.notify(reply{Warning: text}) }

// ReportProgress reports whether it did, which it does only if the request under way has asked for it.
func (l *Link) ReportProgress(done, total int64) bool {
	return l.wantsProgress.Load() && l.notify(reply{Progress: &[2]int64{done, total}})
}

// notify never waits, since the client reads only while it is in a call.
func (l *Link) notify(notice reply) bool {
	select {
	case l.replies <- notice:
		return true
	default:
		return false
	}
}

// Ended is closed once the client has gone. Its last requests may still be waiting for Receive.
func (l *Link) Ended() <-chan struct{} { return l.ended }

// HangUp ends the requests after those that have been sent already.
func (l *Link) HangUp() {
	_ = l.conn.CloseRead()
	_ = l.conn.SetWriteDeadline(time.Now())
}

// Close is for when Receive has returned nil. It fails if the client broke the protocol.
func (l *Link) Close() error {
	_ = l.conn.SetWriteDeadline(time.Now().Add(time.Second))
	close(l.closing)
	<-l.written
	l.conn.Close()
	return l.readErr
}

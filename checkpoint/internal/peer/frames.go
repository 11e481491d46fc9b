package peer

import (
	"bufio"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/ckpt/ckpt/internal/mem"
)

// A request is three streams: its op, its arguments and its body. An answer is two: a refusal,
// which is empty if there is none, and the reply. A stream is frames that each start with
// their length, and ends with an empty one.

const maxFrame = 256 << 10

// A wire is a connection on which every read and write has [Patience].
type wire struct {
	conn *tls.Conn
	in   *bufio.Reader
	out  *bufio.Writer
	// isIdle lets a read wait for ever.
	isIdle bool
}

func newWire(conn *tls.Conn) *wire {
	w := &wire{conn: conn}
	w.in, w.out = bufio.NewReader(w), bufio.NewWriter(w)
	return w
}

// close says no goodbye, which a cut link would hold up.
func (w *wire) close() { _ = w.conn.NetConn().Close() }

func (w *wire) Read(p []byte) (int, error) {
	var deadline time.Time
	if !w.isIdle {
		deadline = time.Now().Add(Patience)
	}
	_ = w.conn.SetReadDeadline(deadline) // or the read fails too
	return w.conn.Read(p)
}

func (w *wire) Write(p []byte) (int, error) {
	_ = w.conn.SetWriteDeadline(time.Now().Add(Patience))
	return w.conn.Write(p)
}

// sendFrame leaves a failure for the next flush to report.
func (w *wire) sendFrame(data []byte) error {
	_, _ = w.out.Write(binary.BigEndian.AppendUint32(nil, uint32(len(data))))
	_, err := w.out.Write(data)
	return err
}

func (w *wire) sendBytes(data []byte) {
	for frame := range slices.Chunk(data, maxFrame) {
		_ = w.sendFrame(frame)
	}
	_ = w.sendFrame(nil)
}

// sendLast sends the last stream of a request or an answer. r may be nil.
func (w *wire) sendLast(r io.Reader) error {
	if r != nil {
		if err := w.sendFrames(r); err != nil {
			return err
		}
	}
	_ = w.sendFrame(nil)
	return w.out.Flush()
}

var frames = mem.Pool{New: func() any { return new([maxFrame]byte) }}

func (w *wire) sendFrames(r io.Reader) error {
	frame := frames.Get().(*[maxFrame]byte)
	defer frames.Put(frame)
	for {
		n, err := r.Read(frame[:])
		if n > 0 {
			if err := w.sendFrame(frame[:n]); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (w *wire) receiveBytes() ([]byte, error) { return io.ReadAll(&stream{wire: w}) }

// A stream reads the wire's next stream.
type stream struct {
	wire *wire
	// left is what remains of the frame.
	left     int
	hasEnded bool
}

func (s *stream) Read(p []byte) (n int, err error) {
	if s.left == 0 && !s.hasEnded {
		var length [4]byte
		if _, err := io.ReadFull(s.wire.in, length[:]); err != nil {
			return 0, unexpected(err)
		}
		s.left = int(binary.BigEndian.Uint32(length[:]))
		s.hasEnded = s.left == 0
	}
	if s.hasEnded {
		return 0, io.EOF
	}
	n, err = io.ReadFull(s.wire.in, p[:min(len(p), s.left)])
	s.left -= n
	return n, unexpected(err)
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

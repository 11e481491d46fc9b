package mesh

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	grpcmem "google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/internal/rpc"
)

// pieceBytes is the most data in a frame. With its kind, it fills a pooled buffer.
const pieceBytes = 1<<20 - 1

// The kinds of frame.
const (
	welcome   = iota // accepts a link
	piece            // of a message
	lastPiece        // of a message
	farewell         // ends a link, and gives the reason
)

// A frame is one gRPC message: a byte for the kind, and then the data.
type frame struct {
	kind byte
	data []byte
}

// A partial is a message that frames are added to as they arrive.
type partial struct {
	kind byte // of the latest
	data *[]byte
}

type codec struct{}

func (codec) Name() string { return "ckpt-frame" }

// Marshal copies, since gRPC may still hold a message after it was sent.
func (codec) Marshal(v any) (grpcmem.BufferSlice, error) {
	f := v.(frame)
	b := rpc.Buffers.Get(1 + len(f.data))
	(*b)[0] = f.kind
	copy((*b)[1:], f.data)
	return grpcmem.BufferSlice{grpcmem.NewBuffer(b, rpc.Buffers)}, nil
}

func (codec) Unmarshal(data grpcmem.BufferSlice, v any) (err error) {
	p, reader := v.(*partial), data.Reader()
	defer reader.Close()
	p.kind, err = reader.ReadByte()
	if err != nil {
		return errors.New("an empty frame")
	}
	if p.kind == farewell || p.data == nil {
		p.data = new([]byte)
	}
	have, want := len(*p.data), len(*p.data)+reader.Remaining()
	if want > cap(*p.data) {
		larger := rpc.Buffers.Get(want)
		copy(*larger, *p.data)
		rpc.Buffers.Put(p.data)
		p.data = larger
	}
	*p.data = (*p.data)[:want]
	if want > have {
		_, err = reader.Read((*p.data)[have:])
	}
	return err
}

// A stream is either end of a gRPC stream.
type stream interface {
	SendMsg(any) error
	RecvMsg(any) error
}

// A link is the stream between two workers.
type link struct {
	stream stream
	// outbox has room for a welcome, one round's message and a farewell, so adding never blocks.
	outbox chan frame
	ended  chan struct{}

	// These are guarded by the mesh's mu.
	isSending bool
	inbox     []*[]byte
	err       error // why no more will come
}

func newLink(s stream) *link {
	return &link{stream: s, outbox: make(chan frame, 3), ended: make(chan struct{})}
}

// run returns when the worker has left or the stream has broken. The caller then ends the stream,
// which tells a worker that is leaving that all its messages have arrived.
func (m *Mesh) run(worker int, l *link) {
	defer close(l.ended)
	go m.send(l)
	err := m.receive(l)
	m.update(func() { l.err = fmt.Errorf("%w: %s %w", gpu.ErrWorkerLost, m.name(worker), err) })
}

func (m *Mesh) receive(l *link) error {
	var message partial
	for {
		if err := l.stream.RecvMsg(&message); err != nil {
			// The side that was called sees any broken connection as a canceled context.
			if status.Code(err) == codes.Canceled {
				return errors.New("has lost its connection")
			}
			return fmt.Errorf("has lost its connection: %s", status.Convert(err).Message())
		}
		switch message.kind {
		case farewell:
			return fmt.Errorf("has left: %s", *message.data)
		case lastPiece:
			m.update(func() { l.inbox = append(l.inbox, message.data) })
			message = partial{}
		}
	}
}

// send leaves it to receive to report a broken stream.
func (m *Mesh) send(l *link) {
	for {
		select {
		case f := <-l.outbox:
			for ; f.kind == lastPiece && len(f.data) > pieceBytes; f.data = f.data[pieceBytes:] {
				_ = l.stream.SendMsg(frame{piece, f.data[:pieceBytes]})
			}
			_ = l.stream.SendMsg(f)
			if f.kind == lastPiece {
				m.update(func() { l.isSending = false })
			}
		case <-l.ended:
			m.update(func() { l.isSending = false })
			return
		}
	}
}

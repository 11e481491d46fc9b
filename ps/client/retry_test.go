package client_test

import (
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
)

// A lossyProxy passes requests on, and can break the connection in place of a reply.
type lossyProxy struct {
	address string
	// dropAfter, if positive, counts down the replies to the one that is lost.
	dropAfter atomic.Int32
	dropped   atomic.Int32
}

func newLossyProxy(t *testing.T, target string) *lossyProxy {
	listener := jobtest.Listen(t, "127.0.0.1:0")
	p := &lossyProxy{address: listener.Addr().String()}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go p.forward(conn, target)
		}
	}()
	return p
}

func (p *lossyProxy) forward(front net.Conn, target string) {
	defer front.Close()
	back, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer back.Close()
	go func() {
		_, _ = io.Copy(back, front)
		back.Close()
	}()
	const dataFrame = 0 // of HTTP/2, whose frames start with 3 bytes of length and then the type
	for {
		frame := make([]byte, 9)
		if _, err := io.ReadFull(back, frame); err != nil {
			return
		}
		frame = append(frame, make([]byte, int(frame[0])<<16|int(frame[1])<<8|int(frame[2]))...)
		if _, err := io.ReadFull(back, frame[9:]); err != nil {
			return
		}
		if frame[3] == dataFrame && p.dropAfter.Add(-1) == 0 {
			p.dropped.Add(1)
			return
		}
		if _, err := front.Write(frame); err != nil {
			return
		}
	}
}

func TestACallWhoseReplyIsLostIsAppliedOnce(t *testing.T) {
	for _, mode := range []ps.Mode{ps.Async, ps.Sync} {
		job := jobtest.Start(t, 1, counters(mode, 1))
		proxy := newLossyProxy(t, job.Addresses[0])
		c, err := client.Dial(t.Context(), []string{proxy.address}, client.Options{})
		require.NoError(t, err)
		defer c.Close()
		jobtest.Load(t, c)

		const calls = 4 // two pushes, a barrier and a save
		for lost := range int32(calls) {
			proxy.dropAfter.Store(lost + 1)
			countAndSave(t, []*client.Client{c}, int64(lost))
		}
		require.EqualValues(t, calls, proxy.dropped.Load())
		requireCounts(t, c, calls, calls)
		infos, err := checkpoint.Store{FS: job.Root}.List(t.Context())
		require.NoError(t, err)
		require.Len(t, infos, calls)
	}
}

package peer

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func listen(t *testing.T) Endpoint {
	e, err := Listen(t.Context(), "127.0.0.1")
	require.NoError(t, err)
	t.Cleanup(e.Close)
	return e
}

// launch returns two ranks that echo the arguments and the body, and counts their calls.
func launch(t *testing.T) (a, b Endpoint, calls *atomic.Int64) {
	a, b, calls = listen(t), listen(t), new(atomic.Int64)
	echo := func(_ context.Context, r Request) (io.ReadCloser, error) {
		calls.Add(1)
		if r.Op == "refuse" {
			return nil, errors.New("no")
		}
		body, err := io.ReadAll(r.Body)
		reply := io.MultiReader(bytes.NewReader(r.Args), bytes.NewReader(body))
		if r.Op == "break" {
			reply = io.MultiReader(reply, iotest.ErrReader(errors.New("broken")))
		}
		return io.NopCloser(reply), err
	}
	a.Admit([]Card{a.Card(), b.Card()}, echo)
	b.Admit([]Card{a.Card(), b.Card()}, echo)
	return a, b, calls
}

func TestCallsCarryAnySizeOverOneConnection(t *testing.T) {
	a, _, _ := launch(t)
	for _, size := range []int{0, 1, maxFrame, 3*maxFrame + 5} {
		args, body := strings.Repeat("a", size), strings.Repeat("b", size)
		_, err := Ask(t.Context(), a, 1, Request{"refuse", nil, strings.NewReader(body)})
		require.ErrorIs(t, err, Refusal("no"))
		reply, err := Ask(t.Context(), a, 1, Request{"echo", []byte(args), strings.NewReader(body)})
		require.NoError(t, err)
		require.True(t, args+body == string(reply), "%d bytes", size)
	}
	require.Len(t, a.(*endpoint).idle[1], 1)
}

func TestABrokenReplyDoesNotPassForAShortOne(t *testing.T) {
	a, _, _ := launch(t)
	_, err := Ask(t.Context(), a, 1, Request{"break", make([]byte, 2*maxFrame), nil})
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.Empty(t, a.(*endpoint).idle[1])
}

func TestOnlyTheLaunchIsLetIn(t *testing.T) {
	a, b, calls := launch(t)

	stranger := listen(t)
	stranger.Admit([]Card{a.Card(), b.Card()}, nil)
	_, err := Ask(t.Context(), stranger, 1, Request{Op: "echo"})
	require.ErrorContains(t, err, "rank 1")

	anonymous, err := tls.Dial("tcp", b.Card().Address, &tls.Config{InsecureSkipVerify: true})
	require.NoError(t, err)
	defer anonymous.Close()
	_, err = anonymous.Read(make([]byte, 1))
	require.ErrorContains(t, err, "certificate required")

	plain, err := net.Dial("tcp", b.Card().Address)
	require.NoError(t, err)
	defer plain.Close()
	_, err = plain.Write([]byte("\x00\x00\x00\x04echo\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"))
	require.NoError(t, err)
	_, _ = io.ReadAll(plain)

	require.Zero(t, calls.Load())
}

func TestNothingIsSentToAnotherLaunchOnTheSamePort(t *testing.T) {
	a, successor := listen(t), listen(t)
	successor.Admit([]Card{a.Card()}, func(context.Context, Request) (io.ReadCloser, error) {
		t.Error("it was sent")
		return nil, nil
	})
	a.Admit([]Card{{successor.Card().Address, make([]byte, ed25519.PublicKeySize)}}, nil)
	_, err := Ask(t.Context(), a, 0, Request{Op: "echo"})
	require.ErrorContains(t, err, "not of this launch")
}

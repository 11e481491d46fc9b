package hdfs

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

// A wiretap sees each message that the client sends, to any server, before it
// leaves, and may choose a fate for it. NameNode calls carry their method's name.
type wiretap func(message []byte) fate

type fate int

const (
	delivered fate = iota
	requestLost
	replyLost    // the server acts, and then seems to hang up
	replyStalled // the server acts, and then seems silent
)

func (tap wiretap) dial(ctx context.Context, network, address string) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return &tappedConn{Conn: socket, tap: tap}, nil
}

type tappedConn struct {
	net.Conn
	tap  wiretap
	fate atomic.Int64
}

func (c *tappedConn) Write(message []byte) (int, error) {
	if fate(c.fate.Load()) == replyStalled {
		return len(message), nil // or the server might finish, and hang up
	}
	if fate(c.fate.Load()) == delivered {
		c.fate.Store(int64(c.tap(message)))
	}
	if fate(c.fate.Load()) == requestLost {
		return 0, errors.Join(io.ErrClosedPipe, c.Close())
	}
	return c.Conn.Write(message)
}

func (c *tappedConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		switch fate := fate(c.fate.Load()); {
		case err != nil || fate == delivered:
			return n, err
		case fate != replyStalled:
			return 0, io.EOF
		}
	}
}

// A trap gives one message a fate.
type trap struct {
	mu    sync.Mutex
	match []byte
	skip  int
	fate  func() fate
}

// set arms the trap for a message that contains match, once skip such have passed.
func (tr *trap) set(match string, skip int, fate func() fate) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.match, tr.skip, tr.fate = []byte(match), skip, fate
}

// disarm reports whether the trap had been sprung.
func (tr *trap) disarm() (sprung bool) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	sprung, tr.fate = tr.fate == nil, nil
	return sprung
}

func (tr *trap) tap(message []byte) fate {
	tr.mu.Lock()
	if tr.fate == nil || !bytes.Contains(message, tr.match) || bytes.Contains(message, []byte("renewLease")) {
		tr.mu.Unlock()
		return delivered
	}
	tr.skip--
	if tr.skip >= 0 {
		tr.mu.Unlock()
		return delivered
	}
	decide := tr.fate
	tr.fate = nil
	tr.mu.Unlock()
	return decide()
}

func always(f fate) func() fate { return func() fate { return f } }

func openTrapped(t *testing.T, url string, opts Options) (*FS, *trap) {
	tr := new(trap)
	opts.dial = wiretap(tr.tap).dial
	return open(t, url, opts), tr
}

func requireOutage(t *testing.T, err error) {
	t.Helper()
	require.True(t, fs.IsTransient(err), "want a transient error, got %v", err)
	for _, wrong := range []error{fs.ErrNotExist, fs.ErrExist, io.EOF} {
		require.NotErrorIs(t, err, wrong)
	}
}

// Each message of each operation is lost in turn, before and after it arrives.
func TestEveryLostMessageIsAnOutage(t *testing.T) {
	url, ctx, data := fresh(t), t.Context(), noise(smallBlock+1000)
	direct := open(t, url, smallBlocks(t))
	require.NoError(t, fs.WriteFile(ctx, direct, "dir/f", data))
	f, trap := openTrapped(t, url, smallBlocks(t))

	for name, operation := range map[string]func(t *testing.T) error{
		"Stat": func(*testing.T) error {
			_, err := f.Stat(ctx, "dir/f")
			return err
		},
		"List": func(t *testing.T) error {
			entries, err := f.List(ctx, "dir")
			require.True(t, err != nil || len(entries) == 1)
			return err
		},
		"Read": func(t *testing.T) error {
			got, err := fs.ReadFile(ctx, f, "dir/f")
			require.True(t, err != nil || bytes.Equal(data, got))
			return err
		},
		"Remove": func(t *testing.T) error {
			require.NoError(t, direct.Mkdir(ctx, "doomed"))
			return f.Remove(ctx, "doomed")
		},
		"Rename": func(t *testing.T) error {
			require.NoError(t, errors.Join(direct.Remove(ctx, "to"), direct.Mkdir(ctx, "from")))
			return f.Rename(ctx, "from", "to/deep")
		},
		"Create": func(t *testing.T) error {
			require.NoError(t, direct.Remove(ctx, "new"))
			err := f.Create(ctx, "new/f", 0, func(w io.Writer) error {
				_, _ = w.Write(data[:smallBlock+1]) // a careless caller
				_, _ = w.Write(data[smallBlock+1:])
				return nil
			})
			if err == nil {
				requireFile(t, direct, "new/f", data)
			} else if entry, err := direct.Stat(ctx, "new/f"); err == nil {
				require.Zero(t, entry.Size, "only a file not known to be ours may stay")
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, loss := range []fate{requestLost, replyLost} {
				for skip := 0; ; skip++ {
					// This also shows that the last failure does not bar the NameNode.
					_, err := f.Stat(ctx, ".")
					require.NoError(t, err)
					trap.set("", skip, always(loss))
					err = operation(t)
					if !trap.disarm() {
						require.NoError(t, err)
						require.NotZero(t, skip)
						break
					}
					requireOutage(t, err)
				}
			}
		})
	}
}

func TestSilentServers(t *testing.T) {
	url, data := fresh(t), noise(1000)
	require.NoError(t, fs.WriteFile(t.Context(), open(t, url, smallBlocks(t)), "f", data))
	read := func(ctx context.Context, f *FS) error {
		_, err := fs.ReadFile(ctx, f, "f")
		return err
	}
	write := func(ctx context.Context, f *FS) error { return fs.WriteFile(ctx, f, rand.Text(), data) }
	for name, test := range map[string]struct {
		stall     string
		operation func(context.Context, *FS) error
	}{
		"NameNode":       {"getBlockLocations", read},
		"ReadHandshake":  {"\x00\x1c\x51", read},
		"WriteHandshake": {"\x00\x1c\x50", write},
		"Acknowledgment": {string(data), write},
	} {
		t.Run(name+"/Cancel", func(t *testing.T) {
			opts := smallBlocks(t)
			opts.Timeout = time.Hour
			f, trap := openTrapped(t, url, opts)
			ctx, cancel := context.WithCancel(t.Context())
			trap.set(test.stall, 0, func() fate {
				time.AfterFunc(20*time.Millisecond, cancel)
				return replyStalled
			})
			err := test.operation(ctx, f)
			require.ErrorIs(t, err, context.Canceled)
			require.False(t, fs.IsTransient(err))
			require.NoError(t, test.operation(t.Context(), f))
		})
		t.Run(name+"/Timeout", func(t *testing.T) {
			t.Parallel()
			opts := smallBlocks(t)
			opts.Timeout = 2 * time.Second
			f, trap := openTrapped(t, url, opts)
			trap.set(test.stall, 0, always(replyStalled))
			err := test.operation(t.Context(), f)
			requireOutage(t, err)
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		})
	}
}

// The client takes a file's size and its blocks from two calls.
func TestFileChangesWhileOpening(t *testing.T) {
	url, ctx := fresh(t), t.Context()
	direct := open(t, url, smallBlocks(t))
	f, trap := openTrapped(t, url, smallBlocks(t))
	require.NoError(t, fs.WriteFile(ctx, direct, "f", []byte("old")))
	require.NoError(t, fs.WriteFile(ctx, direct, "g", []byte("new and longer")))

	trap.set("getBlockLocations", 0, func() fate {
		require.NoError(t, direct.Rename(ctx, "g", "f"))
		return delivered
	})
	requireFile(t, fs.Retry(f, fs.RetryOptions{}), "f", []byte("new and longer"))

	trap.set("getBlockLocations", 0, func() fate {
		require.NoError(t, direct.Remove(ctx, "f"))
		return delivered
	})
	_, err := f.Open(ctx, "f", 0, -1)
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func closedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return listener.Addr().String()
}

func TestNobodyListens(t *testing.T) {
	_, err := Open(t.Context(), "hdfs://"+closedAddress(t)+"/runs", smallBlocks(t))
	requireOutage(t, err)
	require.ErrorContains(t, err, "connection refused")
}

package host

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A client is the Python package's end of the socket, with a host at the other.
type client struct {
	t      *testing.T
	store  checkpoint.Store
	conn   *net.UnixConn
	memory *os.File
	served chan error
}

func startClient(t *testing.T) *client {
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(sockets[0]), "trainer"), os.NewFile(uintptr(sockets[1]), "agent")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	require.NoError(t, err)
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))

	root := t.TempDir()
	c := &client{t: t, store: checkpoint.Store{FS: fs.Local(root)}, conn: conn.(*net.UnixConn), served: make(chan error, 1)}
	defer theirs.Close()
	hosts, err := net.FileConn(theirs)
	require.NoError(t, err)
	go func() {
		defer close(c.served)
		c.served <- (&Host{Logger: slog.New(slog.DiscardHandler)}).Serve(t.Context(), hosts.(*net.UnixConn), nil)
	}()
	c.receiveMemory()
	t.Cleanup(func() {
		conn.Close()
		<-c.served
		c.memory.Close()
	})
	c.mustCall(fmt.Sprintf(`{"op": "open_writer"}{"root": %q}`, base64.StdEncoding.EncodeToString([]byte(root))))
	return c
}

func (c *client) receiveMemory() {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := c.conn.ReadMsgUnix(make([]byte, 1), control)
	require.NoError(c.t, err)
	messages, err := unix.ParseSocketControlMessage(control[:n])
	require.NoError(c.t, err)
	descriptors, err := unix.ParseUnixRights(&messages[0])
	require.NoError(c.t, err)
	c.memory = os.NewFile(uintptr(descriptors[0]), "memory")
}

func frame(text, body string) []byte {
	header := binary.LittleEndian.AppendUint32(nil, uint32(len(text)))
	return append(binary.LittleEndian.AppendUint32(header, uint32(len(body))), text+body...)
}

// send gives every request the same body, which is valid as the values of a save.
func (c *client) send(text string) {
	_, err := c.conn.Write(frame(text, `{"n": 1}`))
	require.NoError(c.t, err)
}

type reply struct {
	Result   json.RawMessage
	Failure  *wire.Failure
	Warning  string
	Progress []int64
}

// receive passes over notices.
func (c *client) receive() reply {
	for {
		var header [8]byte
		_, err := io.ReadFull(c.conn, header[:])
		require.NoError(c.t, err)
		textSize := binary.LittleEndian.Uint32(header[:])
		data := make([]byte, textSize+binary.LittleEndian.Uint32(header[4:]))
		_, err = io.ReadFull(c.conn, data)
		require.NoError(c.t, err)
		var r reply
		require.NoError(c.t, json.Unmarshal(data[:textSize], &r))
		if r.Warning == "" && r.Progress == nil {
			return r
		}
	}
}

func (c *client) call(text string) reply {
	c.send(text)
	return c.receive()
}

func (c *client) mustCall(text string) reply {
	r := c.call(text)
	require.Nil(c.t, r.Failure, text)
	return r
}

func (c *client) write(position int64, data []byte) {
	_, err := c.memory.WriteAt(data, position)
	require.NoError(c.t, err)
}

// oneBlock lists one tensor of bytes, named w.
func oneBlock(position int64, shape, shard string) string {
	return fmt.Sprintf(`"blocks": {"names": ["w"], "positions": [%d], "form_indexes": [0], "forms": [{"dtype": "U8", "shape": %s, "shard": %s}]}`,
		position, shape, shard)
}

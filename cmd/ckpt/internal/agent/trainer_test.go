package agent

import (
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
)

// A trainer is the Python package's end of the socket, with an agent at the other.
type trainer struct {
	t      *testing.T
	store  checkpoint.Store
	conn   *net.UnixConn
	memory *os.File
	served chan error
}

func startTrainer(t *testing.T) *trainer {
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(sockets[0]), "trainer"), os.NewFile(uintptr(sockets[1]), "agent")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	require.NoError(t, err)
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))

	root := t.TempDir()
	tr := &trainer{t: t, store: checkpoint.Store{FS: fs.Local(root)}, conn: conn.(*net.UnixConn), served: make(chan error, 1)}
	config := Config{Describe: func(info checkpoint.Info) any { return info.Number }, Logger: slog.New(slog.DiscardHandler)}
	go func() {
		defer close(tr.served)
		defer theirs.Close()
		tr.served <- Serve(t.Context(), theirs, config)
	}()
	tr.receiveMemory()
	t.Cleanup(func() {
		conn.Close()
		<-tr.served
		tr.memory.Close()
	})
	tr.mustCall(fmt.Sprintf(`{"op": "open", "open": {"root": %q, "writer": {}}}`, root))
	return tr
}

func (tr *trainer) receiveMemory() {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := tr.conn.ReadMsgUnix(make([]byte, 1), control)
	require.NoError(tr.t, err)
	messages, err := unix.ParseSocketControlMessage(control[:n])
	require.NoError(tr.t, err)
	descriptors, err := unix.ParseUnixRights(&messages[0])
	require.NoError(tr.t, err)
	tr.memory = os.NewFile(uintptr(descriptors[0]), "memory")
}

func frame(text, body string) []byte {
	header := binary.LittleEndian.AppendUint32(nil, uint32(len(text)))
	return append(binary.LittleEndian.AppendUint32(header, uint32(len(body))), text+body...)
}

// send gives every request the same body, which is valid as the values of a save.
func (tr *trainer) send(text string) {
	_, err := tr.conn.Write(frame(text, `{"n": 1}`))
	require.NoError(tr.t, err)
}

// receive passes over events.
func (tr *trainer) receive() reply {
	for {
		var header [frameHeaderSize]byte
		_, err := io.ReadFull(tr.conn, header[:])
		require.NoError(tr.t, err)
		textSize := binary.LittleEndian.Uint32(header[:])
		data := make([]byte, textSize+binary.LittleEndian.Uint32(header[4:]))
		_, err = io.ReadFull(tr.conn, data)
		require.NoError(tr.t, err)
		var r reply
		require.NoError(tr.t, json.Unmarshal(data[:textSize], &r))
		if r.Warning == "" && r.Progress == nil {
			return r
		}
	}
}

func (tr *trainer) call(text string) reply {
	tr.send(text)
	return tr.receive()
}

func (tr *trainer) mustCall(text string) reply {
	r := tr.call(text)
	require.Nil(tr.t, r.Failure, text)
	return r
}

func (tr *trainer) write(position int64, data []byte) {
	_, err := tr.memory.WriteAt(data, position)
	require.NoError(tr.t, err)
}

// oneBlock lists one tensor of bytes, named w.
func oneBlock(position int64, shape, shard string) string {
	return fmt.Sprintf(`"blocks": {"names": ["w"], "positions": [%d], "form_indexes": [0], "forms": [{"dtype": "U8", "shape": %s, "shard": %s}]}`,
		position, shape, shard)
}

package hdfs

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/hdfstest"
)

// decryptKey answers as Hadoop's key server does, for zones whose keys are all zeros.
func decryptKey(t *testing.T, w http.ResponseWriter, r *http.Request) {
	var request struct{ Material, IV string }
	assert.NoError(t, json.NewDecoder(r.Body).Decode(&request))
	key, keyErr := base64.URLEncoding.DecodeString(request.Material)
	iv, ivErr := base64.URLEncoding.DecodeString(request.IV)
	block, err := aes.NewCipher(make([]byte, len(key)))
	assert.NoError(t, errors.Join(keyErr, ivErr, err))
	for i := range iv {
		iv[i] ^= 0xff
	}
	cipher.NewCTR(block, iv).XORKeyStream(key, key)
	assert.NoError(t, json.NewEncoder(w).Encode(map[string]string{"material": base64.RawURLEncoding.EncodeToString(key)}))
}

func (c clusterTest) encryptionZone(t *testing.T) {
	var silent atomic.Bool
	asked := make(chan struct{}, 2)
	keyServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !silent.Load() {
			decryptKey(t, w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body)
		asked <- struct{}{}
		<-r.Context().Done()
	}))
	defer keyServer.Close()
	conf, opts := c.Conf(), Options{ConfDir: t.TempDir()}
	conf["hadoop.security.key.provider.path"] = "kms://http@" + keyServer.Listener.Addr().String() + "/kms"
	hdfstest.WriteConf(t, opts.ConfDir, conf)
	f, data := open(t, c.url, opts), noise(hdfstest.BlockSize+packetSize+41)
	for zone, bits := range map[string]int{"short": 128, "long": 256} {
		require.NoError(t, f.Mkdir(t.Context(), zone))
		c.NameNodes[0].MakeZone(t, f.root.Path+"/"+zone, bits)
	}

	require.NoError(t, fs.WriteFile(t.Context(), f, "short/f", data))
	requireFile(t, f, "short/f", data)
	require.Empty(t, c.Replicas(t, data[:hdfstest.BlockSize]), "stored in the clear")
	local := filepath.Join(t.TempDir(), "f")
	c.Shell(t, "-get", c.url+"/short/f", local)
	fetched, err := os.ReadFile(local)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, fetched), "Hadoop's own client decrypts it to other bytes")

	for want, err := range map[string]error{
		"-size 128":         fs.Touch(t.Context(), f, "long/f"),
		"key.provider.path": fs.Touch(t.Context(), open(t, c.url, c.opts), "short/g"),
	} {
		require.ErrorContains(t, err, want)
		require.False(t, fs.IsTransient(err))
	}

	silent.Store(true)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-asked; cancel() }()
	require.ErrorIs(t, fs.Touch(ctx, f, "short/cancelled"), context.Canceled)
	opts.Timeout = 3 * time.Second
	requireOutage(t, fs.Touch(t.Context(), open(t, c.url, opts), "short/timed out"))
}

// An erasureCodedConn makes a Hadoop 2 NameNode say what Hadoop 3 says of everything
// in an erasure-coded folder.
type erasureCodedConn struct {
	net.Conn
	isStat atomic.Bool
	reply  bytes.Buffer
}

func (c *erasureCodedConn) Write(request []byte) (int, error) {
	c.isStat.Store(bytes.Contains(request, []byte("getFileInfo")))
	return c.Conn.Write(request)
}

func (c *erasureCodedConn) Read(p []byte) (int, error) {
	if c.reply.Len() == 0 {
		var size uint32
		if err := binary.Read(c.Conn, binary.BigEndian, &size); err != nil {
			return 0, err
		}
		frame := make([]byte, size)
		if _, err := io.ReadFull(c.Conn, frame); err != nil {
			return 0, err
		}
		_, headerSize := protowire.ConsumeBytes(frame)
		if message, _ := protowire.ConsumeBytes(frame[headerSize:]); c.isStat.Load() && len(message) > 0 {
			const status = "\x0a\x13" + "\x8a\x01\x10" + "\x0a\x0cRS-6-3-1024k\x20\x01" // fs.ecPolicy: its name and ID
			frame = protowire.AppendBytes(frame[:headerSize:headerSize], append(message, status...))
		}
		c.reply.Write(binary.BigEndian.AppendUint32(nil, uint32(len(frame))))
		c.reply.Write(frame)
	}
	return c.reply.Read(p)
}

func TestErasureCodingIsRefused(t *testing.T) {
	url, opts := fresh(t), smallBlocks(t)
	var coded atomic.Bool
	opts.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil || !coded.Load() {
			return socket, err
		}
		return &erasureCodedConn{Conn: socket}, nil
	}
	f := open(t, url, opts)
	require.NoError(t, fs.WriteFile(t.Context(), f, "f", []byte("x")))
	coded.Store(true)
	f.sessions.demote(f.root.Host) // so that it connects anew

	_, openErr := Open(t.Context(), url+"/not/made/yet", opts)
	_, readErr := fs.ReadFile(t.Context(), f, "f")
	for _, err := range []error{openErr, readErr, fs.Touch(t.Context(), f, "g")} {
		require.ErrorContains(t, err, "erasure coding (RS-6-3-1024k)")
		require.ErrorContains(t, err, "-replicate")
		require.False(t, fs.IsTransient(err))
	}
}

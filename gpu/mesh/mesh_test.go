package mesh_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/gpu/mesh"
)

func connect(t *testing.T, workers int, opts mesh.Options) []*mesh.Mesh {
	listeners, _ := cachetest.Listen(t, workers)
	return cachetest.Connect(t, listeners, opts)
}

// Each worker leaves as soon as its own last call returns.
func TestEveryMessageArrivesWhole(t *testing.T) {
	meshes := connect(t, 3, mesh.Options{})
	message := func(from, to, size int) []byte {
		return bytes.Repeat([]byte{byte(from), byte(to), byte(size)}, size/3+1)[:size]
	}
	require.NoError(t, errors.Join(cachetest.Together(3, func(worker int) error {
		defer meshes[worker].Close()
		for _, size := range []int{0, 1, 1<<20 - 1, 1 << 20, 0, 20 << 20} {
			got, err := meshes[worker].AllToAll(t.Context(), [][]byte{message(worker, 0, size), message(worker, 1, size), message(worker, 2, size)})
			if err != nil {
				return err
			}
			for from := range got {
				assert.True(t, bytes.Equal(message(from, worker, size), got[from]), "%d bytes from %d to %d", size, from, worker)
			}
		}
		return nil
	})...))
}

func TestLockStepNamesASilentWorker(t *testing.T) {
	meshes := connect(t, 3, mesh.Options{})
	meshes[0].SetTimeout(50 * time.Millisecond)
	errs := cachetest.Together(2, func(worker int) error {
		_, err := meshes[worker].AllToAll(t.Context(), make([][]byte, 3))
		if worker == 0 { // worker 2 now answers, too late for worker 0 only
			_, _ = meshes[2].AllToAll(t.Context(), make([][]byte, 3))
			return err
		}
		_, next := meshes[worker].AllToAll(t.Context(), make([][]byte, 3))
		return errors.Join(err, next)
	})
	for _, err := range errs {
		require.ErrorIs(t, err, gpu.ErrWorkerLost)
		require.Regexp(t, `worker 2 at 127.0.0.1:\d+ gave no answer within 50ms`, err)
	}
}

func TestACallEndsWithItsContext(t *testing.T) {
	meshes := connect(t, 2, mesh.Options{})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := meshes[0].AllToAll(ctx, make([][]byte, 2))
	require.ErrorIs(t, err, context.Canceled)
	_, err = meshes[0].AllToAll(t.Context(), make([][]byte, 2))
	require.ErrorIs(t, err, context.Canceled, "a round that was given up cannot be followed by another")
}

func selfSigned(t *testing.T) *tls.Config {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(cert)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

func TestOnlyAWorkerOfTheGroupJoins(t *testing.T) {
	config := selfSigned(t)
	listeners, addresses := cachetest.Listen(t, 2)
	opts := mesh.Options{Workers: addresses, TLS: config, PeerTLS: config, Token: "secret"}
	joined := make(chan error)
	go func() {
		first, err := mesh.Join(t.Context(), listeners[0], opts)
		if err == nil {
			_, err = first.AllToAll(t.Context(), make([][]byte, 2))
			first.Close()
		}
		joined <- err
	}()
	second := opts
	second.Worker = 1
	for message, spoil := range map[string]func(*mesh.Options){
		"the token is missing or wrong": func(o *mesh.Options) { o.Token = "other" },
		"was called as worker 0 of 3":   func(o *mesh.Options) { o.Workers = append(addresses[:2:2], "unused:1") },
		"did not join within 300ms": func(o *mesh.Options) {
			o.PeerTLS, o.Timeout = &tls.Config{RootCAs: config.RootCAs}, 300*time.Millisecond
		},
	} {
		wrong := second
		spoil(&wrong)
		spare, _ := cachetest.Listen(t, 1)
		_, err := mesh.Join(t.Context(), spare[0], wrong)
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, "worker 0 at "+addresses[0])
	}
	m, err := mesh.Join(t.Context(), listeners[1], second)
	require.NoError(t, err)
	defer m.Close()
	_, err = m.AllToAll(t.Context(), make([][]byte, 2))
	require.NoError(t, errors.Join(err, <-joined))
}

// A publicListener is on loopback, and claims not to be.
type publicListener struct{ net.Listener }

func (publicListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1} }

func TestBadOptions(t *testing.T) {
	one, config := []string{"self:1"}, selfSigned(t)
	config.ClientAuth = tls.NoClientCert
	for message, opts := range map[string]mesh.Options{
		"no Worker 1 among 1":       {Workers: one, Worker: 1},
		"have one address":          {Workers: []string{"self:1", "self:1"}},
		"is negative":               {Workers: one, Timeout: -1},
		"need both TLS and PeerTLS": {Workers: one, TLS: config},
		"printable ASCII":           {Workers: one, Token: "a b"},
		"not a loopback address":    {Workers: one, Token: "secret"},
		"needs TLS with a token":    {Workers: one, TLS: config, PeerTLS: config},
	} {
		listeners, _ := cachetest.Listen(t, 1)
		_, err := mesh.Join(t.Context(), publicListener{listeners[0]}, opts)
		require.ErrorContains(t, err, message)
	}
}

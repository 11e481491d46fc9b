package server_test

import (
	"crypto/tls"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/ps/server"
)

func TestCheckAddress(t *testing.T) {
	for _, address := range []string{"127.0.0.1:1", "127.8.8.8:1", "[::1]:1", "localhost:1"} {
		require.NoError(t, server.Options{}.CheckAddress(address))
	}
	for _, address := range []string{":1", "0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1"} {
		for _, unsafe := range []server.Options{{}, {Token: "t"}, {TLS: &tls.Config{}}, {TLS: &tls.Config{ClientAuth: tls.RequireAnyClientCert}}} {
			require.ErrorContains(t, unsafe.CheckAddress(address), "not a loopback address")
		}
		for _, allowed := range []server.Options{{Insecure: true}, {TLS: &tls.Config{}, Token: "t"}, {TLS: &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert}}} {
			require.NoError(t, allowed.CheckAddress(address))
		}
	}
}

// A wideListener is bound to loopback, but says that it is on every interface.
type wideListener struct{ net.Listener }

func (wideListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero, Port: 1} }

func TestServeChecksItsListener(t *testing.T) {
	s, err := server.Open(t.Context(), fs.Local(t.TempDir()), summing(ps.Async, 1))
	require.NoError(t, err)
	require.ErrorContains(t, s.ServeMetrics(t.Context(), wideListener{jobtest.Listen(t, "127.0.0.1:0")}), "not a loopback address")
	require.ErrorContains(t, s.Serve(t.Context(), wideListener{jobtest.Listen(t, "127.0.0.1:0")}), "not a loopback address")
}

// Dial only prepares a connection, so nothing is sent either way.
func TestATokenIsNotSentInTheClear(t *testing.T) {
	_, err := wire.Dial("server.invalid:1", nil, "secret")
	require.ErrorContains(t, err, "needs TLS")
}

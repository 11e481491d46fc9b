package faultproxy_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

// proxied returns a proxy, a way to fetch some bytes through it, and the number
// of requests that reached the server.
func proxied(t *testing.T, link faultproxy.Link) (*faultproxy.TCP, func(size int) error, *atomic.Int64) {
	served := new(atomic.Int64)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		served.Add(1)
		size, _ := strconv.Atoi(r.URL.RawQuery)
		_, _ = w.Write(make([]byte, size))
	}))
	t.Cleanup(server.Close)
	proxy := faultproxy.NewTCP(t, server.Listener.Addr().String(), link)
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return proxy, func(size int) error {
		response, err := client.Get("http://" + proxy.Addr() + "?" + strconv.Itoa(size))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		_, err = io.CopyN(io.Discard, response.Body, int64(size))
		return err
	}, served
}

func TestLinkDelaysAndPaces(t *testing.T) {
	_, fetch, _ := proxied(t, faultproxy.Link{RoundTrip: 40 * time.Millisecond, BytesPerSecond: 10e6})
	start := time.Now()
	require.NoError(t, fetch(1e6))
	require.GreaterOrEqual(t, time.Since(start), 140*time.Millisecond)
}

func TestFaultsEnd(t *testing.T) {
	proxy, fetch, served := proxied(t, faultproxy.Link{})
	proxy.DropReply()
	require.Error(t, fetch(10))
	require.EqualValues(t, 1, served.Load(), "the request took effect")

	proxy.SetDown(true)
	require.Error(t, fetch(10))
	require.EqualValues(t, 1, served.Load())
	proxy.SetDown(false)

	proxy.CutAfter(1e6)
	require.Error(t, fetch(2e6))
	require.False(t, proxy.CutPending())
	require.NoError(t, fetch(2e6))
}

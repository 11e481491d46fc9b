package metrics

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
)

func TestAPortAloneMeansLoopback(t *testing.T) {
	for _, address := range []string{"0", ":0", "127.0.0.1:0"} {
		server, err := Serve(address)
		require.NoError(t, err)
		require.Regexp(t, `^127\.0\.0\.1:[1-9]`, server.Address)
		server.Observe(checkpoint.Event{Kind: checkpoint.EventSave, Step: 7})

		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+server.Address+"/metrics", nil)
		require.NoError(t, err)
		reply, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		text, err := io.ReadAll(reply.Body)
		require.NoError(t, err)
		require.NoError(t, reply.Body.Close())
		require.Contains(t, string(text), `ckpt_last_step{event="save"} 7`)

		_, err = Serve(server.Address)
		require.ErrorContains(t, err, "address already in use")
		require.NoError(t, server.Close())
	}
}

package writer

import (
	"bytes"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
)

func TestEventsThatNobodyReadsAreDroppedWithOneWarning(t *testing.T) {
	ours, theirs, err := os.Pipe()
	require.NoError(t, err)
	defer ours.Close()
	var warnings bytes.Buffer
	pipe := newEventPipe(theirs, slog.New(slog.NewTextHandler(&warnings, nil)))

	const sent = 50_000 // more than the queue and the pipe hold
	for range sent {
		pipe.send(checkpoint.Event{Kind: checkpoint.EventRetry})
	}
	require.Equal(t, 1, strings.Count(warnings.String(), "dropped"))

	go pipe.close() //nolint:errcheck // it cannot fail
	lines, err := io.ReadAll(ours)
	require.NoError(t, err)
	received := bytes.Count(lines, []byte("\n"))
	require.GreaterOrEqual(t, received, cap(pipe.queue))
	require.Less(t, received, sent)
}

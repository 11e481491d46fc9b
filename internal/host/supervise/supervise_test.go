package supervise

import (
	"context"
	"log/slog"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
)

// A call to a dead mount heeds no context.
func TestRunLeavesAStuckCallBehind(t *testing.T) {
	code, err := Run(t.Context(), Options{
		Command: []string{"true"},
		Scratch: t.TempDir(),
		Grace:   time.Millisecond,
		Logger:  slog.New(slog.DiscardHandler),
		Open: func(context.Context, checkpoint.Options) (*checkpoint.Saver, error) {
			_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
			select {
			case <-t.Context().Done():
			case <-time.After(20 * time.Second):
			}
			return nil, syscall.EIO
		},
	})
	require.NoError(t, err)
	require.Equal(t, 137, code)
}

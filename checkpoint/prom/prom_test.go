package prom_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/prom"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestCollectorFollowsASaver(t *testing.T) {
	collector := prom.NewCollector()
	saver, err := checkpoint.Open(t.Context(), memfs.NewDisk(), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}, Events: collector.Observe})
	require.NoError(t, err)
	value := 12345
	part := checkpoint.Part{Name: "value", State: checkpoint.JSON(&value)}
	for _, step := range []int64{10, 20} {
		_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{Step: step}, part)
		require.NoError(t, err)
	}
	_, err = saver.LoadNumber(t.Context(), 2, part)
	require.NoError(t, err)
	collector.Observe(checkpoint.Event{Kind: checkpoint.EventSave, Step: 30, Bytes: 99, Err: errors.New("the disk is full")})

	require.NoError(t, testutil.CollectAndCompare(collector, strings.NewReader(`
# HELP ckpt_last_step The training step of the last such event that succeeded.
# TYPE ckpt_last_step gauge
ckpt_last_step{event="load"} 20
ckpt_last_step{event="save"} 20
# HELP ckpt_bytes_total Bytes of the checkpoints saved, uploaded or loaded, before compression and reuse.
# TYPE ckpt_bytes_total counter
ckpt_bytes_total{event="load"} 5
ckpt_bytes_total{event="save"} 10
# HELP ckpt_failures_total Events that report an error, as every retry and fallback does.
# TYPE ckpt_failures_total counter
ckpt_failures_total{event="fallback"} 0
ckpt_failures_total{event="load"} 0
ckpt_failures_total{event="memory"} 0
ckpt_failures_total{event="prune"} 0
ckpt_failures_total{event="retry"} 0
ckpt_failures_total{event="rollback"} 0
ckpt_failures_total{event="save"} 1
ckpt_failures_total{event="skip"} 0
ckpt_failures_total{event="unhealthy"} 0
ckpt_failures_total{event="upload"} 0
`), "ckpt_last_step", "ckpt_bytes_total", "ckpt_failures_total"))

	problems, err := testutil.CollectAndLint(collector)
	require.NoError(t, err)
	require.Empty(t, problems)
}

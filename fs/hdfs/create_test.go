package hdfs

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

// Garbage may grow as large as the live heap, which holds the model.
func requireLittleGarbage(t *testing.T, f *FS) {
	data := make([]byte, 16<<20)
	require.NoError(t, fs.WriteFile(t.Context(), f, "first", data[:1]))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	require.NoError(t, fs.WriteFile(t.Context(), f, "large", data))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(len(data)/4))
	require.Equal(t, before.NumForcedGC, after.NumForcedGC)
}

func TestWritingMakesLittleGarbage(t *testing.T) {
	requireLittleGarbage(t, open(t, fresh(t), Options{ConfDir: confDir(t)}))
}

func TestPausedWriterSendsHeartbeats(t *testing.T) {
	f, trap := openTrapped(t, fresh(t), smallBlocks(t))
	f.sessions.settings.heartbeat = time.Millisecond
	data, heard := noise(3*packetSize), make(chan struct{})
	require.NoError(t, f.Create(t.Context(), "f", 0, inHalves(data, func() {
		trap.set("\x11\xff\xff\xff\xff\xff\xff\xff\xff", 3, func() fate { // a packet numbered -1
			close(heard)
			return delivered
		})
		<-heard
	})))
	requireFile(t, f, "f", data)
}

package hdfs

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

func TestWritingBoundsGarbage(t *testing.T) {
	f, data := open(t, fresh(t), Options{ConfDir: confDir(t)}), make([]byte, 2*collectEvery+collectEvery/4)
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // as if the model were huge
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	require.NoError(t, fs.WriteFile(t.Context(), f, "f", data))
	runtime.ReadMemStats(&after)
	require.Less(t, after.HeapAlloc, before.HeapAlloc+2*collectEvery)
	runtime.KeepAlive(data)
}

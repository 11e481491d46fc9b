package importer

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

func FuzzRebuild(f *testing.F) {
	f.Add(`{"sparse":{"dim":1,"mode":"geo"}}`, make([]byte, 8), make([]byte, 4))
	f.Add(`{"dense":{"size":1},"scalars":{}}`, []byte{}, make([]byte, 4))
	f.Fuzz(func(t *testing.T, description string, keys, values []byte) {
		table, err := rebuild([]byte(description), func(array string) (io.Reader, error) {
			if array == "keys" {
				return bytes.NewReader(keys), nil
			}
			return bytes.NewReader(values), nil
		})
		if err == nil {
			store := checkpoint.Store{FS: memfs.NewDisk()}
			saver, err := checkpoint.Open(t.Context(), store.FS, checkpoint.Options{})
			require.NoError(t, err)
			defer saver.Close()
			_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "t", State: table})
			require.NoError(t, err)
			c, err := store.Inspect(t.Context(), checkpoint.Newest)
			require.NoError(t, err)
			stored, err := ps.OpenStored(c.Source("t"))
			require.NoError(t, err)
			require.LessOrEqual(t, stored.Rows, int64(len(values)/4))
		}
	})
}

package ps_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/ps"
)

func FuzzRebuild(f *testing.F) {
	f.Add(`{"sparse":{"dim":1,"mode":"geo"}}`, make([]byte, 8), make([]byte, 4))
	f.Add(`{"dense":{"size":1},"scalars":{}}`, []byte{}, make([]byte, 4))
	f.Fuzz(func(t *testing.T, description string, keys, values []byte) {
		table, err := ps.Rebuild([]byte(description), func(array string) (io.Reader, error) {
			if array == "keys" {
				return bytes.NewReader(keys), nil
			}
			return bytes.NewReader(values), nil
		})
		if err == nil {
			require.LessOrEqual(t, openStored(t, saved(t, table)).Rows, int64(len(values)/4))
		}
	})
}

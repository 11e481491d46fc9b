package wire

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzFrames(f *testing.F) {
	var valid bytes.Buffer
	require.NoError(f, writeFrame(&valid, []byte("{}"), head{Op: "save"}, Save{}))
	f.Add(valid.Bytes())
	f.Add([]byte{0, 0, 0, 0x40, 0, 0, 0, 0, '{'})
	f.Fuzz(func(t *testing.T, stream []byte) {
		if text, body, err := readFrame(bytes.NewReader(stream)); err == nil {
			r := parseRequest(text, body)
			require.True(t, r.Args != nil || r.malformed != nil)
		}
	})
}

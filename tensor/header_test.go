package tensor

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/safetensors"
)

func FuzzParseHeaderAgreesWithTheFullParser(f *testing.F) {
	for _, name := range []string{"w", `quo"te`, ""} {
		var file bytes.Buffer
		require.NoError(f, Encode(&file, map[string]*Tensor{name: New(F32, 2, 3), "scalar": New(I64), "empty": New(U8, 0)}))
		size := binary.LittleEndian.Uint64(file.Bytes())
		f.Add(file.Bytes()[8:8+size], int64(file.Len()))
	}
	f.Fuzz(func(t *testing.T, text []byte, fileSize int64) {
		header := append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
		got, err := parseHeader(header, fileSize)
		for i, e := range got {
			if slices.ContainsFunc(got[:i], func(other safetensors.Entry) bool { return other.Name == e.Name }) {
				return // the catalog refuses this
			}
		}
		want, wantErr := safetensors.ParseHeader(header, fileSize)
		require.Equal(t, wantErr, err)
		require.Equal(t, want, got)
	})
}

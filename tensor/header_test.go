package tensor

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/safetensors"
)

func FuzzParseHeaderAgreesWithTheFullParser(f *testing.F) {
	for _, name := range []string{"w", `quo"te`, ""} {
		var scope Scope
		require.NoError(f, errors.Join(scope.Add(name, New(F32, 2, 3)), scope.Add("scalar", New(I64)), scope.Add("empty", New(U8, 0))))
		file, err := layOut(scope.persistables)
		require.NoError(f, err)
		f.Add(file.header[8:], file.size)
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

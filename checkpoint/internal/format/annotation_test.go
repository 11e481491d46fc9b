package format

import (
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

func FuzzAnnotation(f *testing.F) {
	f.Add("note", "é", 60, byte(1))
	f.Fuzz(func(t *testing.T, key, value string, at int, flip byte) {
		data, err := Annotation{Labels: map[string]string{key: value}}.Encode()
		if err != nil || !utf8.ValidString(key) || !utf8.ValidString(value) {
			return
		}
		require.Equal(t, value, DecodeAnnotation("a", data).Labels[key])
		data[uint(at)%uint(len(data))] ^= flip | 1
		require.ErrorIs(t, DecodeAnnotation("a", data).Problem, ErrCorrupt)
	})
}

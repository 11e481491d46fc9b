package safetensors

import (
	"bytes"
	"encoding/binary"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const valid = `{"__metadata__":{"k":"v"},"b":{"dtype":"F32","shape":[2],"data_offsets":[4,12]},"a":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]}}`

func fileOf(header string) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, 12)...)
}

func read(file []byte) ([]Entry, error) {
	header, err := Read(bytes.NewReader(file), int64(len(file)))
	return header.Entries, err
}

func TestMalformedHeadersAreRefused(t *testing.T) {
	entries, err := read(fileOf(valid))
	require.NoError(t, err)
	require.Equal(t, Entry{"a", "U8", []int64{2, 2}, int64(8 + len(valid)), 4}, entries[0])

	files := [][]byte{nil, {1, 2, 3}, bytes.Repeat([]byte{0xff}, 20), fileOf(valid)[:30], append(fileOf(valid), 0), fileOf("[]")}
	for _, edit := range [][2]string{
		{"[4,12]", "[2,10]"},
		{"[4,12]", "[5,13]"},
		{"[4,12]", "[12,4]"},
		{"[4,12]", "[4]"},
		{"[4,12]", "[9223372036854775799,9223372036854775807]"},
		{`"b"`, `"a"`},
		{"F32", "F33"},
		{`"U8","shape":[2,2]`, `"F4","shape":[7]`},
		{"[2,2]", "[-2,-2]"},
		{"[2,2]", "[4611686018427387905,4]"},
		{"[2,2]", "[" + strings.Repeat("1,", 1000) + "4]"},
		{"}}", "}} junk"},
	} {
		files = append(files, fileOf(strings.Replace(valid, edit[0], edit[1], 1)))
	}
	for _, file := range files {
		_, err := read(file)
		require.ErrorIs(t, err, ErrFormat, "%.200q", file)
	}
}

func FuzzReadHeader(f *testing.F) {
	f.Add(valid)
	f.Fuzz(func(t *testing.T, header string) {
		entries, err := read(fileOf(header))
		if err != nil {
			require.ErrorIs(t, err, ErrFormat)
			return
		}
		encoded, err := EncodeHeader(entries, 8)
		require.NoError(t, err)
		again, err := read(append(encoded, make([]byte, 12)...))
		require.NoError(t, err)
		require.Len(t, again, len(entries))
		for i, e := range again {
			require.Equal(t, [3]any{entries[i].Name, entries[i].Offset, entries[i].Size}, [3]any{e.Name, e.Offset, e.Size})
		}
	})
}

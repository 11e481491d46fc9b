package format

import (
	"bytes"
	_ "embed"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// allUsed is a manifest, less its first line, that uses every field.
//
//go:embed testdata/all-fields.txt
var allUsed string

func withChecksum(rest string) []byte { return append(checksumLine([]byte(rest)), rest...) }

func TestMalformedManifestsAreRefused(t *testing.T) {
	_, err := Decode(2, withChecksum(allUsed))
	require.NoError(t, err)
	for _, edit := range [][2]string{
		{`"name":"a"`, `"name":"../a"`},
		{`"name":"a"`, `"name":"%2E%2E/a"`},
		{`"name":"a"`, `"name":"/a"`},
		{`"name":"a"`, `"name":"b"`},
		{`"name":"a"`, `"name":"b/c"`},
		{`"p/a"`, `"../ckpt-00000001/p/a"`},
		{`"p/a"`, `"manifest.json"`},
		{`"p/old"`, `"../../etc/passwd"`},
		{`"part":"p"`, `"part":".."`},
		{`"size":9`, `"size":9223372036854775807`},
		{`"size":9`, `"size":-1`},
		{`"chunk_size":4096`, `"chunk_size":0`},
		{`"chunk_size":4096`, `"chunk_size":1099511627776`},
		{`"1 0 5"`, `"2 0 5"`},
		{`"1 0 5"`, `"1 -1 5"`},
		{`"1 0 5"`, `"1 0 6"`},
		{`"number":1`, `"number":2`},
		{`"number":2`, `"number":3`},
		{`"rank":0`, `"rank":1`},
		{`"world_size":1`, `"world_size":99999999999`},
		{`"shares":[`, `"shares":[` + strings.Repeat("{},", maxManifestValues)},
	} {
		_, err := Decode(2, withChecksum(strings.Replace(allUsed, edit[0], edit[1], 1)))
		require.ErrorIs(t, err, ErrCorrupt, "%.50s", edit[1])
	}
}

func TestEveryBitOfAManifestIsCovered(t *testing.T) {
	data := withChecksum(allUsed)
	for bit := range len(data) * 8 {
		flipped := bytes.Clone(data)
		flipped[bit/8] ^= 1 << (bit % 8)
		_, err := Decode(2, flipped)
		require.ErrorIs(t, err, ErrCorrupt, "bit %d", bit)
	}
}

func TestEncodeRefusesWhatDecodeWould(t *testing.T) {
	m, err := Decode(2, withChecksum(allUsed))
	require.NoError(t, err)
	_, err = m.Encode()
	require.NoError(t, err)
	m.Status.Labels = map[string]string{"commas": strings.Repeat(",", maxManifestValues)}
	_, err = m.Encode()
	require.ErrorContains(t, err, "exceeds the limit")
}

package infile

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/charmap"
)

func FuzzLatin1(f *testing.F) {
	f.Add("a" + strings.Repeat("\u00ff\u0080", 3000)) // a character spans two reads
	f.Add("\xc3")
	f.Fuzz(func(t *testing.T, text string) {
		want, wantErr := charmap.ISO8859_1.NewEncoder().String(text)
		got, err := io.ReadAll(Latin1Bytes(strings.NewReader(text)))
		require.Equal(t, wantErr != nil, err != nil)
		require.True(t, err != nil || want == string(got))
	})
}

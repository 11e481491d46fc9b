package format

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// withDetail returns the manifest that uses every field, in format 2, and its detail file.
func withDetail(tb testing.TB) (*Manifest, string) {
	m, err := Decode(2, withChecksum(allUsed))
	require.NoError(tb, err)
	share := &m.Shares[0]
	detail, err := Detail{Files: share.Files}.Encode()
	require.NoError(tb, err)
	share.Detail = PlanDetail(share, 1)
	m.SetVersion()
	encoded, err := m.Abridge(false).Encode()
	require.NoError(tb, err)
	m, err = Decode(2, encoded)
	require.NoError(tb, err)
	return m, string(detail)
}

func TestDetailMustFitItsManifest(t *testing.T) {
	m, detail := withDetail(t)
	_, err := m.DecodeDetail(&m.Shares[0], []byte(detail))
	require.NoError(t, err)
	for _, edit := range [][2]string{
		{`"p/a"`, `"../p/a"`}, {`"p/old"`, `"../old"`}, {`"size":9`, `"size":8`}, {`"chunk_size":4096`, `"chunk_size":0`},
		{`"1 0 5"`, `"2 0 5"`}, {`"1 0 5"`, `"1 0 6"`}, {`"files"`, `"other"`},
	} {
		_, err := m.DecodeDetail(&m.Shares[0], []byte(strings.Replace(detail, edit[0], edit[1], 1)))
		require.ErrorIs(t, err, ErrCorrupt, edit[1])
	}
	m.Shares[0].Detail = nil
	m.SetVersion()
	require.ErrorContains(t, m.Validate(), "no checksums")
}

func FuzzDetail(f *testing.F) {
	m, detail := withDetail(f)
	f.Add(detail)
	f.Fuzz(func(t *testing.T, text string) {
		d, err := m.DecodeDetail(&m.Shares[0], []byte(text))
		if err != nil {
			require.ErrorIs(t, err, ErrCorrupt)
			return
		}
		whole := *m
		whole.Shares = []Share{m.Shares[0]}
		whole.Shares[0].Files = d.Files
		require.NoError(t, whole.Validate())
	})
}

func TestForecastIsALittleAboveTheManifest(t *testing.T) {
	for _, packs := range []bool{false, true} {
		m, _ := withDetail(t)
		share := Share{Part: "model", Kind: "directory", Files: make([]File, 10_000)}
		sizes := make([]int64, len(share.Files))
		for i := range share.Files {
			chunks, name := 1+i%3, fmt.Sprint("layers/", i)
			sizes[i] = int64(chunks) << 20
			digest := Digest{sizes[i], make([]byte, chunks*checksumSize)}
			share.Files[i] = File{Name: EscapedName(name), Path: "model/" + name, ChunkSize: 1 << 20, Digest: digest}
			if packs {
				share.Files[i].Packed = &Packing{Digest: digest}
				for chunk := range int64(chunks) {
					share.Files[i].Packed.Pieces = append(share.Files[i].Packed.Pieces, Piece{Offset: chunk << 20, Length: 1 << 20})
				}
			}
		}
		m.Shares = []Share{share}
		m.SetVersion()
		encoded, err := m.Encode()
		require.NoError(t, err)
		forecast := ForecastShare(&share, sizes, packs, false)
		want, got := footprintOf(encoded), forecast.Listing.Add(forecast.Chunks)
		require.InDelta(t, 1.15, float64(got.Bytes)/float64(want.Bytes), 0.15)
		require.InDelta(t, 1.15, float64(got.Values)/float64(want.Values), 0.15)
	}
}

package checkpoint

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	sum     = `"AAAAAAAAAAAAAAAAAAAAAA=="`
	baseID  = `"00000000-0000-0000-0000-000000000001"`
	allUsed = `"version":1,"number":2,"uuid":"00000000-0000-0000-0000-000000000002","world_size":1,
"ancestors":[{"number":1,"uuid":` + baseID + `}],
"shares":[{"part":"p","rank":0,"base":` + baseID + `,"files":[
{"name":"a","path":"p/a","chunk_size":4096,"size":9,"checksums":` + sum + `},
{"name":"b","path":"p/b","chunk_size":4096,"size":0,"packed":{"size":5,"checksums":` + sum + `,
"sources":[{"uuid":` + baseID + `,"path":"p/old"}],"pieces":["1 0 5"]}}]}]}`
)

func withChecksum(rest string) []byte { return append(checksumLine([]byte(rest)), rest...) }

func TestMalformedManifestsAreRefused(t *testing.T) {
	_, err := decodeManifest(2, withChecksum(allUsed))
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
		_, err := decodeManifest(2, withChecksum(strings.Replace(allUsed, edit[0], edit[1], 1)))
		require.ErrorIs(t, err, ErrCorrupt, "%.50s", edit[1])
	}
}

func TestEveryBitOfAManifestIsCovered(t *testing.T) {
	data := withChecksum(allUsed)
	for bit := range len(data) * 8 {
		flipped := bytes.Clone(data)
		flipped[bit/8] ^= 1 << (bit % 8)
		_, err := decodeManifest(2, flipped)
		require.ErrorIs(t, err, ErrCorrupt, "bit %d", bit)
	}
}

func TestNewerFormatIsRefusedAndNeverPruned(t *testing.T) {
	ctx, disk := t.Context(), fstest.NewDisk()
	require.NoError(t, fs.WriteFile(ctx, disk, "ckpt-00000001/manifest.json", withChecksum(`"number":"of another type","version":2}`)))
	store := Store{FS: disk}
	_, err := store.Load(ctx, Newest)
	require.ErrorIs(t, err, ErrIncompatible)
	require.ErrorContains(t, err, "format 2")

	saver, err := Open(ctx, disk, Options{Keep: Policy{Last: 1}})
	require.NoError(t, err)
	for range 2 {
		_, err = saver.SaveCheckpoint(ctx, trainstatus.Status{})
		require.NoError(t, err)
	}
	_, err = store.Prune(ctx, Policy{Last: 1}, PruneOptions{})
	require.ErrorIs(t, err, ErrIncompatible)
	infos, err := store.List(ctx)
	require.NoError(t, err)
	require.Len(t, infos, 3)
}

// The fuzzer gets a valid checksum for free, so that it reaches the parser.
func FuzzManifest(f *testing.F) {
	f.Add(allUsed)
	f.Add(strings.Replace(allUsed, `"base":`+baseID+",", "", 1))
	f.Fuzz(func(t *testing.T, rest string) {
		disk := fstest.NewDisk()
		require.NoError(t, fs.WriteFile(t.Context(), disk, "ckpt-00000002/manifest.json", withChecksum(rest)))
		require.NoError(t, fs.WriteFile(t.Context(), disk, "ckpt-00000002/p/a", []byte("123456789")))
		if _, err := (Store{FS: disk}).Verify(t.Context(), 2); err != nil {
			require.ErrorIs(t, err, ErrIncompatible)
		}
	})
}

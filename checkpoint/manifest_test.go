package checkpoint

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// withChecksum makes a manifest of everything after its first line, as the format's page says.
func withChecksum(rest string) []byte {
	return fmt.Appendf(nil, "{\n  \"checksum\": \"%x\",%s", xxh3.HashString128(rest).Bytes(), rest)
}

func TestNewerFormatIsRefusedAndNeverPruned(t *testing.T) {
	ctx, disk := t.Context(), memfs.NewDisk()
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
	seed, err := os.ReadFile("internal/format/testdata/all-fields.txt")
	require.NoError(f, err)
	f.Add(string(seed))
	f.Add(regexp.MustCompile(`"base":".*?",`).ReplaceAllString(string(seed), ""))
	f.Fuzz(func(t *testing.T, rest string) {
		disk := memfs.NewDisk()
		require.NoError(t, fs.WriteFile(t.Context(), disk, "ckpt-00000002/manifest.json", withChecksum(rest)))
		require.NoError(t, fs.WriteFile(t.Context(), disk, "ckpt-00000002/p/a", []byte("123456789")))
		if _, err := (Store{FS: disk}).Verify(t.Context(), 2); err != nil {
			require.ErrorIs(t, err, ErrIncompatible)
		}
	})
}

package main

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

func TestRacingCommitsWinOrAreFenced(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte("weights"), 0o666))
	for range 10 {
		root := fs.Local(filepath.Join(t.TempDir(), "root"))
		codes := make([]int, 8)
		var racers sync.WaitGroup
		for i := range codes {
			racers.Go(func() { codes[i], _ = runOn(t.Context(), root, "commit root --keep-last 1 "+dir) })
		}
		racers.Wait()
		require.Subset(t, []int{0, exitFenced}, codes)
		require.Contains(t, codes, 0)
		code, _ := runOn(t.Context(), root, "verify root")
		require.Zero(t, code)
	}
}

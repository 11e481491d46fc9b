package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/trainstatus"
)

func timeProgram(b *testing.B, program string, args ...string) float64 {
	syscall.Sync()
	began := time.Now()
	require.NoError(b, exec.Command(program, args...).Run())
	return time.Since(began).Seconds()
}

// BenchmarkCommit commits a cached folder of 1 GiB, beside dd on the same bytes.
func BenchmarkCommit(b *testing.B) {
	weights := filepath.Join(b.TempDir(), "weights")
	file, err := os.Create(weights)
	require.NoError(b, err)
	_, err = io.CopyN(file, rand.NewChaCha8([32]byte{}), 1<<30)
	require.NoError(b, err)
	require.NoError(b, file.Close())
	var ours, dd float64
	for b.Loop() {
		out := b.TempDir()
		dd += timeProgram(b, "dd", "if="+weights, "of="+filepath.Join(out, "dd"), "bs=4M", "oflag=direct", "conv=fsync")
		ours += timeProgram(b, "ckpt", "commit", filepath.Join(out, "root"), filepath.Dir(weights))
		require.NoError(b, os.RemoveAll(out))
	}
	b.ReportMetric(ours/float64(b.N), "s/commit")
	b.ReportMetric(ours/dd, "time/dd")
}

// BenchmarkRestoreSmallFiles restores 100,000 files of 1 KiB in 1,000 folders, beside
// cp -r and a sync. Both read from the page cache.
func BenchmarkRestoreSmallFiles(b *testing.B) {
	dir, root := b.TempDir(), b.TempDir()
	random, data := rand.NewChaCha8([32]byte{}), make([]byte, 1024)
	for i := range 100_000 {
		name := filepath.Join(dir, fmt.Sprint(i/100), fmt.Sprint(i))
		_, _ = random.Read(data) // never fails
		require.NoError(b, os.MkdirAll(filepath.Dir(name), 0o777))
		require.NoError(b, os.WriteFile(name, data, 0o666))
	}
	timeProgram(b, "ckpt", "commit", root, dir)
	var ours, cp float64
	for b.Loop() {
		// Nothing is removed in between, as ext4 is slow to reuse inodes that were just freed.
		out := b.TempDir()
		cp += timeProgram(b, "sh", "-c", `cp -r "$0" "$1" && sync`, dir, filepath.Join(out, "cp"))
		ours += timeProgram(b, "ckpt", "restore", root, filepath.Join(out, "restored"))
	}
	b.ReportMetric(ours/float64(b.N), "s/restore")
	b.ReportMetric(ours/cp, "time/cp")
}

// BenchmarkList lists 1,000 and 10,000 checkpoints. Linear growth is a ratio of 10.
func BenchmarkList(b *testing.B) {
	roots := map[int]string{1000: b.TempDir(), 10_000: b.TempDir()}
	for count, root := range roots {
		// Moving each aside keeps the set-up linear too.
		scratch := b.TempDir()
		saver, err := checkpoint.Open(context.Background(), fs.Local(scratch), checkpoint.Options{})
		require.NoError(b, err)
		for range count {
			info, err := saver.SaveCheckpoint(context.Background(), trainstatus.Status{})
			require.NoError(b, err)
			require.NoError(b, os.Rename(info.Path, filepath.Join(root, fmt.Sprintf("ckpt-%08d", info.Number))))
		}
	}
	var few, many float64
	for b.Loop() {
		few += timeProgram(b, "ckpt", "ls", roots[1000])
		many += timeProgram(b, "ckpt", "ls", roots[10_000])
	}
	b.ReportMetric(many/float64(b.N), "s/10000")
	b.ReportMetric(many/few, "time/1000")
}

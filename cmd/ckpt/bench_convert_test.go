package main

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var convertGiB = flag.Int("convert-gib", 2, "the size of the model in BenchmarkImport and BenchmarkAverage")

// saveWithPyTorch writes tensors of 64 MiB, one of them transposed. They are different windows
// of one buffer, so that a model larger than memory can be saved.
const saveWithPyTorch = `
import sys, torch
data = torch.randn(2**24 + 2**16).numpy()
state = {f"layer.{i}": torch.frombuffer(data, dtype=torch.float32, count=2**24, offset=4 * i).view(4096, 4096) for i in range(16 * int(sys.argv[2]))}
torch.save(state | {"layer.0": state["layer.0"].T}, sys.argv[1])
`

// convertWithPyTorch prints its seconds, without those of starting Python.
const convertWithPyTorch = `
import os, sys, time, torch, safetensors.torch
began = time.perf_counter()
safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in torch.load(sys.argv[1]).items()}, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
print(time.perf_counter() - began)
`

func runPython(b *testing.B, program string, args ...string) string {
	syscall.Sync()
	out, err := exec.Command(testenv.Need(b, "CKPT_TEST_PYTHON"), append([]string{"-c", program}, args...)...).Output()
	require.NoError(b, err)
	return strings.TrimSpace(string(out))
}

func torchModel(b *testing.B) string {
	file := filepath.Join(b.TempDir(), "model.pt")
	runPython(b, saveWithPyTorch, file, fmt.Sprint(*convertGiB))
	return file
}

// A cost is the total time of several commands, and the most memory that one of them held.
type cost struct{ seconds, peakMiB float64 }

func (c *cost) add(b *testing.B, args ...string) {
	syscall.Sync()
	cmd, began := exec.Command("ckpt", args...), time.Now()
	out, err := cmd.CombinedOutput()
	require.NoError(b, err, "%s", out)
	peak := float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1024
	if runtime.GOOS == "darwin" { // which counts bytes
		peak /= 1024
	}
	c.seconds, c.peakMiB = c.seconds+time.Since(began).Seconds(), max(c.peakMiB, peak)
}

func (c *cost) report(b *testing.B) {
	b.ReportMetric(c.seconds/float64(b.N), "s/command")
	b.ReportMetric(c.peakMiB, "peak-MiB")
	require.Less(b, c.peakMiB, 256.0)
}

// BenchmarkImport imports a file of torch.save. Up to 4 GiB it does so beside torch.load
// and a synced safetensors save, which hold the whole model.
//
// Tensors are float32, of 64 MiB. An import reads its file twice, first to check it, and at 2
// GiB both reads come from the page cache.
func BenchmarkImport(b *testing.B) {
	file := torchModel(b)
	var ours cost
	var theirs float64
	for b.Loop() {
		out := b.TempDir()
		if *convertGiB <= 4 {
			seconds, err := strconv.ParseFloat(runPython(b, convertWithPyTorch, file, filepath.Join(out, "model.safetensors")), 64)
			require.NoError(b, err)
			theirs += seconds
		}
		ours.add(b, "import", filepath.Join(out, "root"), file)
		require.NoError(b, os.RemoveAll(out))
	}
	ours.report(b)
	if theirs > 0 {
		b.ReportMetric(ours.seconds/theirs, "time/pytorch")
	}
}

// BenchmarkAverage exports the mean of five checkpoints. Above 4 GiB they are incremental,
// so that the disk needs room for only two models.
func BenchmarkAverage(b *testing.B) {
	file, root := torchModel(b), b.TempDir()
	for range 5 {
		timeProgram(b, "ckpt", "import", root, file, fmt.Sprint("--incremental=", *convertGiB > 4))
	}
	require.NoError(b, os.Remove(file))
	var ours cost
	for b.Loop() {
		out := filepath.Join(b.TempDir(), "mean.safetensors")
		ours.add(b, "export", root, out, "--average", "last=5")
		require.NoError(b, os.Remove(out))
	}
	ours.report(b)
}

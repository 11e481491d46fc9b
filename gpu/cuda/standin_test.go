package cuda_test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu/cuda"
	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var (
	hardware = flag.Bool("hardware", false, "test on the installed NVIDIA driver instead of the stand-in")
	standIn  = flag.String("standin", "", "a stand-in driver that is already built")

	buildDir      string
	buildStandIn  sync.Once
	checkingLeaks bool // the running test, or its parent, will look for leaks
)

func TestMain(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "standin"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

// toolkitFile returns a path among the toolkit's headers and libraries.
func toolkitFile(t testing.TB, name string) string {
	matches, _ := filepath.Glob(filepath.Join(testenv.Need(t, "CKPT_TEST_CUDA"), "targets", "*", name))
	require.NotEmpty(t, matches, "the toolkit has no %s", name)
	return matches[0]
}

func run(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, out)
	return strings.TrimSpace(string(out))
}

// compile builds the stand-in driver around kernels, a path seen from testdata.
func compile(t testing.TB, dir, kernels string, flags ...string) string {
	library := filepath.Join(dir, driver.Library)
	run(t, exec.Command("g++", append(flags,
		"-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing",
		"-I", "testdata", "-I", toolkitFile(t, "include"), fmt.Sprintf("-DKERNELS=%q", kernels), "-o", library, "testdata/standin.cc")...))
	return library
}

// library returns the driver under test.
func library(t testing.TB) string {
	if *hardware {
		return driver.Library
	}
	if *standIn == "" {
		testenv.Need(t, "CKPT_TEST_CUDA")
		buildStandIn.Do(func() { *standIn = compile(t, buildDir, "../kernels.cu") })
		require.NotEmpty(t, *standIn, "the stand-in did not build")
	}
	if !checkingLeaks {
		checkingLeaks = true
		t.Cleanup(func() {
			checkingLeaks = false
			require.Zero(t, callStandIn(t, "standin_resources", 0), "memory and handles left behind")
		})
	}
	return *standIn
}

func needStandIn(t *testing.T) {
	if *hardware {
		t.Skip("needs the stand-in driver")
	}
}

func callStandIn(t testing.TB, function string, argument uintptr) int32 {
	handle, err := purego.Dlopen(*standIn, purego.RTLD_NOW|purego.RTLD_LOCAL)
	require.NoError(t, err)
	address, err := purego.Dlsym(handle, function)
	require.NoError(t, err)
	result, _, _ := purego.SyscallN(address, argument)
	return int32(result)
}

func on(t testing.TB, devices ...int) cuda.Backend {
	return cuda.Backend{Library: library(t), Devices: devices}
}

// several returns up to count different devices, or device 0 twice if it is alone.
func several(t testing.TB, count int) []int {
	cuda, err := driver.Load(library(t))
	require.NoError(t, err)
	installed, err := cuda.Count()
	require.NoError(t, err)
	devices := make([]int, max(2, min(count, installed)))
	for i := range devices {
		devices[i] = i % installed
	}
	return devices
}

// TestInstrumented repeats the device tests in child processes: with the
// stand-in under sanitizers, and with the PTX in place of the kernels' source.
func TestInstrumented(t *testing.T) {
	needStandIn(t)
	testenv.Need(t, "CKPT_TEST_CUDA")
	testenv.Need(t, "CKPT_TEST_LONG")
	program := os.Args[0]
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		program = filepath.Join(t.TempDir(), "cuda.test") // Go's race detector cannot share a process with a sanitizer
		run(t, exec.Command("go", "test", "-c", "-race=false", "-o", program))
	}
	translated := filepath.Join(t.TempDir(), "ptx.cc")
	require.NoError(t, os.WriteFile(translated, []byte(translatePTX(t, readPTX(t))), 0o644))

	for name, c := range map[string]struct {
		kernels, flag string
		preload       []string
	}{
		"AddressSanitizer": {"../kernels.cu", "-fsanitize=address,undefined,float-cast-overflow", []string{"libasan.so", "libstdc++.so"}},
		"ThreadSanitizer":  {"../kernels.cu", "-fsanitize=thread", []string{"libtsan.so"}},
		"PTX":              {translated, "-fno-sanitize=all", nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var preload []string
			for _, runtime := range c.preload {
				preload = append(preload, run(t, exec.Command("g++", "-print-file-name="+runtime)))
			}
			child := exec.Command(program, "-test.v", "-test.run=^Test(Device|LockStep(Matches|With))", "-standin="+compile(t, t.TempDir(), c.kernels, c.flag))
			child.Env = append(os.Environ(), "LD_PRELOAD="+strings.Join(preload, ":"),
				"ASAN_OPTIONS=detect_leaks=0", "UBSAN_OPTIONS=halt_on_error=1", "TSAN_OPTIONS=halt_on_error=1")
			out := run(t, child)
			require.Contains(t, out, "--- PASS: TestDeviceBackend")
			require.NotContains(t, out, "SKIP")
		})
	}
}

package testenv

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// LoopbackOnly gives the calling goroutine, and the processes it starts from now
// on, a network of their own that has nothing but loopback. It is for programs
// that listen on every interface, such as torchrun and srun. It needs root.
func LoopbackOnly(t *testing.T) {
	t.Helper()
	runtime.LockOSThread() // never unlocked, so the thread ends with the test
	err := unix.Unshare(unix.CLONE_NEWNET)
	if errors.Is(err, os.ErrPermission) && os.Getenv("CKPT_TEST_ALL") == "" {
		t.Skip("making a network namespace needs root")
	}
	require.NoError(t, err)

	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(socket)
	loopback, err := unix.NewIfreq("lo")
	require.NoError(t, err)
	loopback.SetUint16(unix.IFF_UP)
	require.NoError(t, unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback))

	// With AI_ADDRCONFIG, which Slurm uses, glibc resolves nothing on a host whose
	// only address is 127.0.0.1.
	alias, err := unix.NewIfreq("lo:1")
	require.NoError(t, err)
	require.NoError(t, alias.SetInet4Addr([]byte{127, 0, 0, 2}))
	require.NoError(t, unix.IoctlIfreq(socket, unix.SIOCSIFADDR, alias))
}

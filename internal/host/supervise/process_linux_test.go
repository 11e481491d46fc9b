package supervise

import (
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// startProcess returns once the command has become the program with the given name.
func startProcess(t *testing.T, becomes string, command ...string) process {
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	p := process{processID: processID{pid: cmd.Process.Pid}}
	require.Eventually(t, func() bool { return slices.Contains(p.programNames(), becomes) }, time.Minute, time.Millisecond)
	return p
}

func TestShellThatIsStartingACommandIsNotTakenToHandleSignals(t *testing.T) {
	shell := startProcess(t, "sh", "sh", "-c", "while :; do sleep 0; done")
	for range 500 {
		require.False(t, shell.handles(syscall.SIGUSR1, time.Now().Add(time.Minute)))
	}
}

func TestProcessThatKeepsASignalBlockedHandlesIt(t *testing.T) {
	one := startProcess(t, "sleep", "env", "--block-signal=USR1", "sleep", "600")
	require.True(t, one.handles(syscall.SIGUSR1, time.Now().Add(time.Hour)))
	require.False(t, one.handles(syscall.SIGUSR2, time.Now().Add(time.Hour)))

	all := startProcess(t, "sleep", "env", "--block-signal", "sleep", "600")
	require.True(t, all.handles(syscall.SIGUSR1, time.Now().Add(10*time.Millisecond)))
}

package supervisor

import (
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

// A group is the child and what it starts. Signals go to all of them, because
// the trainer is often below a shell that passes none on.
type group struct {
	id int
	// exited yields the child's exit code, or 128 plus the signal that killed it.
	exited chan int
}

func startGroup(cmd *exec.Cmd) (*group, error) {
	cmd.SysProcAttr = groupAttributes()
	exited, started := make(chan int, 1), make(chan error)
	go func() {
		// On Linux the child dies with the thread that started it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err != nil {
			return
		}
		_ = cmd.Wait() // the state says more than the error
		if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
			exited <- signalCode(status.Signal())
		} else {
			exited <- status.ExitStatus()
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return &group{cmd.Process.Pid, exited}, nil
}

// signalCode is the exit code that shells report for death by sig.
func signalCode(sig syscall.Signal) int { return 128 + int(sig) }

func (g *group) signal(sig syscall.Signal) { _ = syscall.Kill(-g.id, sig) }

// emptyPoll is how often to call empty: no event reports the end of a group.
const emptyPoll = 10 * time.Millisecond

// empty reports whether every member has gone. Call it only after exited.
func (g *group) empty() bool {
	// As a container's first process we inherit orphans, which count until reaped.
	for {
		if pid, _ := syscall.Wait4(-g.id, nil, syscall.WNOHANG, nil); pid <= 0 {
			return syscall.Kill(-g.id, 0) != nil
		}
	}
}

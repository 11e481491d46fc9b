package supervise

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// An attempt is one start of the child.
type attempt struct {
	*supervisor
	keeper   *keeper
	restarts int
	// hasStopped is set once a trainer has said that it has saved and stopped, unless
	// its launcher has since started it again.
	hasStopped bool
}

// prepare restores the newest checkpoint of the root, if there is a root.
func (a *attempt) prepare() error {
	if !a.hasRoot() {
		return nil
	}
	if err := a.openSaver(); err != nil {
		return err
	}
	return a.keeper.restore()
}

// run returns the child's exit code once its family has gone and its last commit
// has ended.
func (a *attempt) run() (int, error) {
	// A socket for each attempt, so that a straggler cannot commit into the next.
	folder, listener, err := listenInPrivateFolder()
	if err != nil {
		return 0, err
	}
	defer folder.remove()
	stopServing := a.serveClients(listener)
	defer stopServing()
	stops, stopListening, err := listenForStops(folder.path)
	if err != nil {
		return 0, err
	}
	defer stopListening()

	watchdog, err := startWatchdog(a.Watchdog, folder.path)
	if err != nil {
		a.Logger.Warn("no watchdog: if ckpt run is killed, the child's descendants will go on running", "error", err)
	}
	defer watchdog.dismiss()
	child, err := startFamily(a.childCommand(folder.path), a.SignalGroup)
	if err != nil {
		return 0, err
	}
	watchdog.watchGroup(child.group)
	code := a.superviseChild(child, stops)
	if a.hasStopped {
		return stoppedCode, nil
	}
	return code, nil
}

func (a *attempt) childCommand(folder string) *exec.Cmd {
	cmd := exec.Command(a.Command[0], a.Command[1:]...)
	cmd.Stdout, cmd.Stderr = a.Stdout, a.Stderr
	if a.Stdin != nil {
		cmd.Stdin = a.Stdin
	}
	cmd.Env = append(append(os.Environ(), a.Env...), attemptVar+"="+folder, fmt.Sprint("CKPT_RESTARTS=", a.restarts))
	if a.hasRoot() {
		cmd.Env = append(cmd.Env,
			RunVar+"="+folder,
			"CKPT_RESUME="+a.keeper.resumeDir,
			fmt.Sprint("CKPT_STEP=", a.keeper.resumed.Status.Step),
			fmt.Sprint("CKPT_EPOCH=", a.keeper.resumed.Status.Epoch),
		)
	}
	return cmd
}

// superviseChild forwards signals until the whole family has gone. The child may
// exit first, as a shell does on SIGTERM, while the trainer below it still saves.
func (a *attempt) superviseChild(child *family, stops <-chan net.Conn) int {
	var (
		code            int
		exited, killing bool
		warned          bool // by SIGUSR1
		grace, poll     <-chan time.Time
		aborted         = a.aborting.Done()
		fenced          = a.keeper.fenced
		deaths          = make(chan os.Signal, 1)
	)
	signal.Notify(deaths, syscall.SIGCHLD)
	defer signal.Stop(deaths)
	stop := func(sig syscall.Signal) {
		if grace == nil {
			grace, poll = time.After(a.Grace), time.After(shortestPoll)
			child.stop(sig)
		}
	}
	kill := func(reason error) {
		if !killing {
			a.Logger.Warn("killing the child", "reason", reason)
			killing, poll = true, time.After(0)
		}
	}
	for {
		select {
		case sig := <-a.forward:
			if isStop(sig) {
				stop(sig)
			} else {
				warned = warned || sig == syscall.SIGUSR1
				child.signal(sig)
			}
		case trainer := <-stops:
			if !a.hasStopped {
				a.hasStopped, poll = true, time.After(shortestPoll)
				child.noteLastWorkers(readProcessTree())
			}
			trainer.Close()
		case <-deaths:
			child.reapOrphans(readProcessTree())
		case <-fenced:
			fenced = nil
			stop(syscall.SIGTERM)
		case <-grace:
			kill(errGraceOver)
		case <-aborted:
			aborted = nil
			kill(context.Cause(a.aborting))
		case code = <-child.exited:
			exited, poll = true, time.After(shortestPoll)
		case <-poll:
			start := time.Now()
			tree := readProcessTree()
			// On a host with thousands of processes, leave the time to the last save.
			poll = time.After(min(max(shortestPoll, 20*time.Since(start)), longestPoll))
			switch {
			case exited && child.reap(tree):
				return code
			case killing:
				child.kill(tree)
			case grace != nil:
				child.continueStop(tree)
			case exited:
				stop(syscall.SIGTERM) // what the child left behind must not overlap the next
			case warned && child.hasIdleLauncher(tree):
				stop(syscall.SIGTERM)
			case !warned && child.resumeIfRestarted(tree):
				// Nobody has asked this node to stop, as when torchrun takes in another.
				a.Logger.Info("the launcher has started the trainers again")
				a.hasStopped, poll = false, nil
			}
		}
	}
}

// No event reports that a process was orphaned, or that a family has gone.
const shortestPoll, longestPoll = 10 * time.Millisecond, 250 * time.Millisecond

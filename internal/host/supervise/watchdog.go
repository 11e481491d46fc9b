package supervise

import (
	"fmt"
	"io"
	"os/exec"
	"os/signal"
	"syscall"
)

// A watchdog is a process that kills an attempt's family if the supervisor dies,
// as of SIGKILL. It learns of that death from the end of its standard input.
// A nil watchdog does nothing.
type watchdog struct {
	cmd   *exec.Cmd
	input io.Writer
}

// startWatchdog runs command, which calls [Watch] with the argument that is added
// to it. run is the attempt's value of attemptVar.
func startWatchdog(command []string, run string) (*watchdog, error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Args = append(cmd.Args, run)
	// What kills the supervisor's process group must miss it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &watchdog{cmd, input}, nil
}

func (w *watchdog) watchGroup(group int) {
	if w != nil {
		fmt.Fprintln(w.input, group)
	}
}

func (w *watchdog) dismiss() {
	if w != nil {
		_ = w.cmd.Process.Kill()
		_ = w.cmd.Wait()
	}
}

// Watch is the work of [Options.Watchdog]. Once input has ended, it kills the
// child's process group, each process that was started with run in attemptVar, and
// their descendants. Ancestry alone cannot tell: the orphans now belong to init.
func Watch(input io.Reader, run string) {
	// Some schedulers send these to every process of a job.
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT)
	var group int // stays 0 if the supervisor dies before it has told us
	_, _ = fmt.Fscanln(input, &group)
	_, _ = io.Copy(io.Discard, input)

	killed := map[processID]bool{}
	for more := true; more; {
		more = false
		for _, p := range findAbandoned(readProcessTree(), group, run) {
			if !killed[p.processID] {
				p.signal(syscall.SIGKILL)
				killed[p.processID], more = true, true // it may just have started another
			}
		}
	}
	if group > 1 {
		_ = syscall.Kill(-group, syscall.SIGKILL) // all there is to do without a tree
	}
}

func findAbandoned(tree processTree, group int, run string) []process {
	var found []process
	for _, siblings := range tree {
		for _, p := range siblings {
			if group > 1 && p.group == group || run != "" && p.getenv(attemptVar) == run {
				found = append(found, p)
			}
		}
	}
	return tree.withDescendants(found)
}

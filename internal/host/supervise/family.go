package supervise

import (
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
)

// A family is the child and all its descendants. On Linux we adopt its orphans, so
// none can leave it, whatever session it starts. Where the process tree cannot be
// read, the family is the child's process group.
type family struct {
	// group is the child's pid, and the ID of its process group.
	group int
	// exited yields the child's exit code, or 128 plus the signal that killed it.
	exited chan int
	// signalGroup sends signals to the whole group, and not along a route.
	signalGroup bool
	// strangers were below us before the child was, as after "helper & exec ckpt run".
	strangers map[processID]bool

	// lastWorkers holds the children that each launcher had when a trainer saved and stopped.
	lastWorkers map[process][]process

	// These are set by stop.
	stopSignal syscall.Signal
	toldToStop map[processID]bool // has every member of that moment; false if it was spared
	launchers  []process          // that have not been told
}

func startFamily(cmd *exec.Cmd, signalGroup bool) (*family, error) {
	f := &family{exited: make(chan int, 1), signalGroup: signalGroup, strangers: map[processID]bool{}}
	tree := readProcessTree()
	for _, p := range tree.withDescendants(tree[os.Getpid()]) {
		f.strangers[p.processID] = true
	}

	cmd.SysProcAttr = childAttributes()
	started := make(chan error)
	go func() {
		// On Linux the child dies with the thread that started it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			f.exited <- waitForExitCode(cmd)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	f.group = cmd.Process.Pid
	return f, nil
}

func waitForExitCode(cmd *exec.Cmd) int {
	_ = cmd.Wait() // the state says more than the error
	status := cmd.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return signalCode(status.Signal())
	}
	return status.ExitStatus()
}

// signalCode is the exit code that shells report for death by sig.
func signalCode(sig syscall.Signal) int { return 128 + int(sig) }

// roots returns the child and the orphans that we have adopted. What we start for
// our own needs, such as a credential helper, stays in our process group.
func (f *family) roots(tree processTree) []process {
	ownGroup := syscall.Getpgrp()
	return slices.DeleteFunc(slices.Clone(tree[os.Getpid()]), func(p process) bool {
		return p.group == ownGroup || f.strangers[p.processID]
	})
}

// signal sends sig to the trainers and to the wrappers above them.
func (f *family) signal(sig syscall.Signal) { f.deliver(readProcessTree(), sig) }

// deliver is signal, and returns the route that it took.
func (f *family) deliver(tree processTree, sig syscall.Signal) *route {
	if f.signalGroup {
		_ = syscall.Kill(-f.group, sig)
		outside := func(p process) bool { return p.group != f.group }
		return &route{recipients: slices.DeleteFunc(tree.withDescendants(f.roots(tree)), outside)}
	}
	r := planRoute(tree, f.roots(tree), f.group, sig)
	// With nobody to spare, one call also reaches what a shell has started since.
	toGroup := !r.foundTrainer && len(r.launchers) == 0
	if toGroup {
		_ = syscall.Kill(-f.group, sig)
	}
	for _, p := range r.recipients {
		if !toGroup || p.group != f.group {
			p.signal(sig)
		}
	}
	return r
}

// stop is signal for a signal that ends the attempt. Call continueStop from then on.
func (f *family) stop(sig syscall.Signal) {
	tree := readProcessTree()
	f.stopSignal, f.toldToStop = sig, map[processID]bool{}
	for _, p := range tree.withDescendants(f.roots(tree)) {
		f.toldToStop[p.processID] = false
	}
	f.recordStop(f.deliver(tree, sig))
}

func (f *family) recordStop(r *route) {
	for _, p := range slices.Concat(r.recipients, r.launchers) {
		f.toldToStop[p.processID] = true
	}
	f.launchers = append(f.launchers, r.launchers...)
}

// continueStop tells those that stop spared, once there is no reason to spare them:
// a process whose parent has gone, and a launcher that is idle or starts new workers.
// What was started after the signal may be the last save, and is left alone.
func (f *family) continueStop(tree processTree) {
	isNew := func(p process) bool {
		_, known := f.toldToStop[p.processID]
		return !known
	}
	var waiting []process
	for _, launcher := range f.launchers {
		if slices.ContainsFunc(tree[launcher.pid], isNew) || f.isIdle(tree, launcher) {
			launcher.signal(f.stopSignal)
		} else {
			waiting = append(waiting, launcher)
		}
	}
	f.launchers = waiting

	orphans := slices.DeleteFunc(f.roots(tree), func(p process) bool { return isNew(p) || f.toldToStop[p.processID] })
	r := planRoute(tree, orphans, f.group, f.stopSignal)
	for _, p := range r.recipients {
		p.signal(f.stopSignal)
	}
	f.recordStop(r)
}

// kill may miss a process that is being started. Repeat it until the family is empty.
func (f *family) kill(tree processTree) {
	_ = syscall.Kill(-f.group, syscall.SIGKILL)
	for _, p := range tree.withDescendants(f.roots(tree)) {
		p.signal(syscall.SIGKILL)
	}
}

// reapOrphans collects the orphans that have exited while the child runs.
func (f *family) reapOrphans(tree processTree) {
	for _, p := range f.roots(tree) {
		if p.pid != f.group {
			_, _ = syscall.Wait4(p.pid, nil, syscall.WNOHANG, nil)
		}
	}
}

// reap collects the orphans that have exited, and reports whether the family had
// gone when tree was read. It leaves out those we may not signal, such as a daemon
// started with sudo. Call it only after exited.
func (f *family) reap(tree processTree) (empty bool) {
	if tree == nil {
		for {
			pid, _ := syscall.Wait4(-f.group, nil, syscall.WNOHANG, nil)
			if pid <= 0 {
				return syscall.Kill(-f.group, 0) != nil
			}
		}
	}
	// Every member has a root above it. One that has exited still counts, since
	// tree may lack the process that it started last.
	empty = true
	for _, p := range f.roots(tree) {
		if syscall.Kill(p.pid, 0) == nil {
			empty = false
		}
		_, _ = syscall.Wait4(p.pid, nil, syscall.WNOHANG, nil)
	}
	return empty
}

package supervise

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// A processID stays unique when the system reuses the pid.
type processID struct {
	pid     int
	started uint64
}

// A process is what Linux's /proc said of one. Its methods read /proc again, and
// answer no for a process that has gone or may not be inspected.
type process struct {
	processID
	group int
}

// A processTree holds every process, under the pid of its parent.
type processTree map[int][]process

// readProcessTree returns nil where /proc does not describe our processes: on
// macOS, and in a PID namespace that has not mounted its own.
func readProcessTree() processTree {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil
	}
	all, err := procfs.AllProcs()
	if err != nil {
		return nil
	}
	tree := processTree{}
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			tree[stat.PPID] = append(tree[stat.PPID], process{processID{stat.PID, stat.Starttime}, stat.PGRP})
		}
	}
	return tree
}

// withDescendants returns roots and all below them, each once.
func (t processTree) withDescendants(roots []process) []process {
	var all []process
	seen := map[int]bool{}
	for queue := slices.Clone(roots); len(queue) > 0; queue = queue[1:] {
		if p := queue[0]; !seen[p.pid] {
			seen[p.pid] = true
			all, queue = append(all, p), append(queue, t[p.pid]...)
		}
	}
	return all
}

// Family returns a process and all that descend from it, if this system tells.
func Family(pid int) (pids []int, known bool) {
	tree := readProcessTree()
	for _, p := range tree.withDescendants([]process{{processID: processID{pid: pid}}}) {
		pids = append(pids, p.pid)
	}
	return pids, tree != nil
}

func procPath(pid int, name string) string { return filepath.Join("/proc", strconv.Itoa(pid), name) }

func readProcFile(pid int, name string) string {
	data, _ := os.ReadFile(procPath(pid, name))
	return string(data)
}

func (p process) signal(sig syscall.Signal) { _ = syscall.Kill(p.pid, sig) }

// handles reports whether p has a handler for sig, or blocks it in order to wait for it.
// A program also blocks every signal for a moment when it starts a process or a thread.
// So such a mask counts only if it lasts until the deadline.
func (p process) handles(sig syscall.Signal, deadline time.Time) bool {
	for {
		caught, blocked := p.signalSets()
		blocksAll := blocked.has(sig) && blocked.has(syscall.SIGSEGV) // no program waits for that
		if caught.has(sig) || !blocksAll || time.Now().After(deadline) {
			return caught.has(sig) || blocked.has(sig)
		}
		time.Sleep(time.Millisecond)
	}
}

type signalSet uint64

func (s signalSet) has(sig syscall.Signal) bool { return s&(1<<(sig-1)) != 0 }

func (p process) signalSets() (caught, blocked signalSet) {
	for line := range strings.Lines(readProcFile(p.pid, "status")) {
		key, value, _ := strings.Cut(line, ":")
		mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64)
		switch key {
		case "SigCgt":
			caught = signalSet(mask)
		case "SigBlk":
			blocked = signalSet(mask)
		}
	}
	return caught, blocked
}

// programNames returns the name of p's executable, and the name it was started
// by. For a script both are the interpreter's; under BusyBox only the second tells.
func (p process) programNames() []string {
	executable, _ := os.Readlink(procPath(p.pid, "exe"))
	startedAs, _, _ := strings.Cut(readProcFile(p.pid, "cmdline"), "\x00")
	return []string{filepath.Base(executable), filepath.Base(startedAs)}
}

// getenv returns a variable of the environment that p was started with.
func (p process) getenv(name string) string {
	for entry := range strings.SplitSeq(readProcFile(p.pid, "environ"), "\x00") {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

package supervise

import (
	"net"
	"path/filepath"
	"slices"
	"syscall"
)

// attemptVar names the attempt's folder of sockets. Every child has it, also without a root.
const attemptVar = "CKPT_ATTEMPT"

// stoppedCode is the exit code of a job that has saved and stopped, and wants to be run again.
const stoppedCode = 75

// listenForStops yields a connection for each trainer that has saved and stopped. Its exit code
// cannot tell us: torchrun turns it into 1, and the signal may have gone to another node. The
// trainer waits until its connection is closed.
func listenForStops(folder string) (stops <-chan net.Conn, end func(), err error) {
	listener, err := net.Listen("unix", filepath.Join(folder, "stop"))
	if err != nil {
		return nil, nil, err
	}
	conns, ended := make(chan net.Conn), make(chan struct{})
	go func() {
		defer listener.Close() // after a failed Accept, refuse callers rather than hang them
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			select {
			case conns <- conn:
			case <-ended:
				conn.Close()
			}
		}
	}()
	return conns, func() { close(ended); listener.Close() }, nil
}

// noteLastWorkers is for a family whose trainers have saved, and are about to exit.
func (f *family) noteLastWorkers(tree processTree) {
	f.lastWorkers = map[process][]process{}
	for _, launcher := range planRoute(tree, f.roots(tree), f.group, syscall.SIGTERM).launchers {
		f.lastWorkers[launcher] = tree[launcher.pid]
	}
}

// isIdle reports whether the last workers of a launcher have gone. It would take that for
// a failure, and may wait for the other nodes in order to start new ones.
func (f *family) isIdle(tree processTree, launcher process) bool {
	workers, known := f.lastWorkers[launcher]
	return known && !slices.ContainsFunc(tree[launcher.pid], func(p process) bool { return slices.Contains(workers, p) })
}

func (f *family) hasIdleLauncher(tree processTree) bool {
	for launcher := range f.lastWorkers {
		if f.isIdle(tree, launcher) {
			return true
		}
	}
	return false
}

// resumeIfRestarted forgets the last workers once new ones have replaced them, and reports that.
func (f *family) resumeIfRestarted(tree processTree) bool {
	for launcher := range f.lastWorkers {
		if f.isIdle(tree, launcher) && len(tree[launcher.pid]) > 0 {
			f.lastWorkers = nil
			return true
		}
	}
	return false
}

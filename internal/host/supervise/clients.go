package supervise

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/ckpt/ckpt/internal/host"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// RunVar is the variable through which a child finds its supervisor. It names the folder of a socket.
const RunVar = "CKPT_RUN"

const socketName = "socket"

// Declare tells the supervisor at run, the value of [RunVar], that dir is
// finished. It returns once dir is committed and may be changed or removed.
func Declare(run, dir string, status trainstatus.Status) (wire.Saved, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return wire.Saved{}, err
	}
	conn, err := net.Dial("unix", filepath.Join(run, socketName))
	if err != nil {
		return wire.Saved{}, fmt.Errorf("reach ckpt run: %w", err)
	}
	defer conn.Close()
	return wire.CommitFolder(conn, wire.SaveFolder{Folder: wire.Path(dir), Status: status})
}

// serveClients serves the child's connections until stop is called, which returns once the
// saves that they began have ended. A save outlives the process that asked for it.
func (a *attempt) serveClients(listener *net.UnixListener) (stop func()) {
	h := &host.Host{Logger: a.Logger, Supervisor: a.keeper}
	dead := make(chan struct{})
	var serving sync.WaitGroup
	serving.Go(func() {
		defer listener.Close() // after a failed Accept, refuse callers rather than hang them
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			serving.Go(func() { a.serveClient(h, conn, dead) })
		}
	})
	return func() {
		listener.Close()
		close(dead)
		serving.Wait()
	}
}

func (a *attempt) serveClient(h *host.Host, conn *net.UnixConn, dead <-chan struct{}) {
	if err := h.Serve(a.aborting, conn, dead); err != nil {
		a.Logger.Warn("a save failed after the trainer had gone", "error", err)
		a.keeper.noteFailure(err)
	}
}

// listenInPrivateFolder makes a socket in a folder that only this user can enter.
// Socket paths are limited to about 100 bytes, which $TMPDIR may exceed.
func listenInPrivateFolder() (*scratch, *net.UnixListener, error) {
	var errs []error
	for _, parent := range []string{os.TempDir(), "/tmp"} {
		folder, err := newScratch(parent, "ckpt-run-socket-")
		if err != nil {
			errs = append(errs, err)
			continue
		}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(folder.path, socketName)})
		if err == nil {
			return folder, listener, nil
		}
		folder.remove()
		errs = append(errs, err)
	}
	return nil, nil, fmt.Errorf("make a socket for the child: %w", errors.Join(errs...))
}

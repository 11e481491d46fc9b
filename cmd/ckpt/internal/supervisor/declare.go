package supervisor

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

// The files in the folder that RunVar names.
const (
	socketName = "socket"
	factsName  = "run.json"
)

// RunVar is the variable through which a child finds its supervisor.
const RunVar = "CKPT_RUN"

// Each connection carries one declaration and its reply. Both ends are the same
// binary, and gob keeps NaN metrics and names that are not UTF-8.
type (
	declaration struct {
		Dir    string
		Status trainstatus.Status
	}
	reply struct {
		Info   checkpoint.Info
		Error  string
		Fenced bool
	}
)

// A remoteError is a commit's failure, as the child sees it.
type remoteError struct{ reply }

func (e remoteError) Error() string        { return e.reply.Error }
func (e remoteError) Is(target error) bool { return e.Fenced && target == checkpoint.ErrFenced }

// Declare tells the supervisor at run, the value of [RunVar], that dir is
// finished. It returns once dir is committed and may be changed or removed.
func Declare(run, dir string, status trainstatus.Status) (checkpoint.Info, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return checkpoint.Info{}, err
	}
	conn, err := net.Dial("unix", filepath.Join(run, socketName))
	if err != nil {
		return checkpoint.Info{}, fmt.Errorf("reach ckpt run: %w", err)
	}
	defer conn.Close()
	if err := gob.NewEncoder(conn).Encode(declaration{dir, status}); err != nil {
		return checkpoint.Info{}, fmt.Errorf("reach ckpt run: %w", err)
	}
	var r reply
	if err := gob.NewDecoder(conn).Decode(&r); err != nil {
		return checkpoint.Info{}, fmt.Errorf("ckpt run went away, so %s may or may not be committed: %w", dir, err)
	}
	if r.Error != "" {
		return checkpoint.Info{}, remoteError{r}
	}
	return r.Info, nil
}

// serveDeclarations commits them one at a time, until the listener is closed and
// the commit in flight has ended. A commit outlives the child that declared it.
func serveDeclarations(listener net.Listener, commit func(declaration) (checkpoint.Info, error)) {
	defer listener.Close() // after a failed Accept, refuse callers rather than hang them
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		answerDeclaration(conn, commit)
	}
}

func answerDeclaration(conn net.Conn, commit func(declaration) (checkpoint.Info, error)) {
	defer conn.Close()
	// A caller that stalls must not hold up the rest.
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	var d declaration
	if err := gob.NewDecoder(conn).Decode(&d); err != nil {
		return
	}
	info, err := commit(d)
	r := reply{Info: info}
	if err != nil {
		r = reply{Error: err.Error(), Fenced: errors.Is(err, checkpoint.ErrFenced)}
	}
	_ = gob.NewEncoder(conn).Encode(r)
}

// listenInPrivateFolder makes a socket in a folder that only this user can enter.
// Socket paths are limited to about 100 bytes, which $TMPDIR may exceed.
func listenInPrivateFolder() (*scratch, net.Listener, error) {
	var errs []error
	for _, parent := range []string{os.TempDir(), "/tmp"} {
		folder, err := newScratch(parent, "ckpt-run-socket-")
		if err != nil {
			errs = append(errs, err)
			continue
		}
		listener, err := net.Listen("unix", filepath.Join(folder.path, socketName))
		if err == nil {
			return folder, listener, nil
		}
		folder.remove()
		errs = append(errs, err)
	}
	return nil, nil, fmt.Errorf("make a socket for the child: %w", errors.Join(errs...))
}

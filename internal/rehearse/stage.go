package rehearse

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/internal/host/supervise"
	"github.com/ckpt/ckpt/internal/rehearse/realroot"
)

// A stage starts the trainer, and answers its requests.
type stage struct {
	Options
	folder, socketFolder string
	roots                *roots
}

// A request is all that the Python package sends over one connection.
type request struct {
	PID  int `json:"pid"`
	Root *struct {
		Name   string `json:"name"`
		Writes bool   `json:"writes"`
	} `json:"root"`
	Report *report `json:"report"`
}

type reply struct {
	Scratch string `json:"scratch"`
	Refusal string `json:"refusal,omitempty"`
}

func newStage(options Options) (_ *stage, err error) {
	s := &stage{Options: options}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	parent, err := filepath.Abs(options.Scratch)
	if err == nil {
		parent, err = filepath.EvalSymlinks(parent)
	}
	if err != nil {
		return nil, err
	}
	if s.folder, err = os.MkdirTemp(parent, "ckpt-rehearsal-"); err != nil {
		return nil, err
	}
	// A socket's path must be short.
	if s.socketFolder, err = os.MkdirTemp("/tmp", "ckpt-rehearsal-socket-"); err != nil {
		return nil, err
	}
	s.roots = newRoots(filepath.Join(s.folder, "roots"))
	return s, os.Symlink(s.socket(), filepath.Join(s.folder, "socket"))
}

func (s *stage) socket() string { return filepath.Join(s.socketFolder, "socket") }

func (s *stage) close() {
	if err := errors.Join(os.RemoveAll(s.folder), os.RemoveAll(s.socketFolder)); err != nil {
		s.Logger.Warn("could not remove the scratch folder", "error", err)
	}
}

// start runs the trainer until it ends, or until it has made so many saves. It is then killed.
func (s *stage) start(ctx context.Context, saves int) (life, error) {
	listener, err := net.Listen("unix", s.socket())
	if err != nil {
		return life{}, err
	}
	cmd := exec.Command(s.Command[0], s.Command[1:]...)
	cmd.Env = append(os.Environ(), realroot.ScratchVar+"="+s.folder)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = s.Output, s.Output, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		return life{}, errors.Join(err, listener.Close())
	}

	r := newRecorder(saves)
	killed := make(chan struct{})
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { s.answer(conn, cmd.Process.Pid, r, killed) })
		}
	})
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()

	var failure error
	select {
	case failure = <-exited:
	case <-r.full:
		killAll(cmd.Process.Pid, r.processes())
		<-exited
	case <-ctx.Done():
		killAll(cmd.Process.Pid, r.processes())
		<-exited
	}
	close(killed)
	err = listener.Close()
	serving.Wait()
	if errors.Is(failure, exec.ErrWaitDelay) { // it has succeeded, and left a child behind
		failure = nil
	}
	return r.life(failure), errors.Join(err, ctx.Err())
}

// answer holds a rank that has made its last save, so that the kill finds the root as it is now.
func (s *stage) answer(conn net.Conn, trainer int, r *recorder, killed <-chan struct{}) {
	answered := make(chan struct{})
	defer close(answered)
	go func() {
		select {
		case <-killed:
		case <-answered:
		}
		_ = conn.Close() // nothing more is to be sent
	}()

	var asked request
	var answer reply
	if err := json.NewDecoder(conn).Decode(&asked); err != nil {
		answer.Refusal = fmt.Sprint("it is of another release: ", err)
	} else if family, known := supervise.Family(trainer); known && !slices.Contains(family, asked.PID) {
		answer.Refusal = "it has not started this process"
	} else if asked.Root != nil {
		answer.Scratch = s.roots.place(asked.Root.Name, asked.Root.Writes)
	} else if asked.Report != nil && r.add(*asked.Report, asked.PID) {
		<-killed
		return
	}
	_ = json.NewEncoder(conn).Encode(answer) // a trainer that has gone shows in its exit
}

// killAll is the loss of a machine: launcher, ranks, workers and agents all go at once.
// Where the system does not tell who descends from whom, the ranks have named themselves.
func killAll(trainer int, ranks []int) {
	family, known := supervise.Family(trainer)
	if !known {
		family = ranks
	}
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} { // none may outlive another and complain
		for _, pid := range append(family, -trainer) {
			_ = syscall.Kill(pid, signal) // it may have exited
		}
	}
}

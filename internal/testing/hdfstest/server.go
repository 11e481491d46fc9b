package hdfstest

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Server is the process of one NameNode or DataNode.
type Server struct {
	// Kill sends SIGKILL and waits for the process to end.
	Kill func()

	logPath  string
	commands io.Writer
	replies  *bufio.Scanner
}

func (c *Cluster) startServer(kind, home string) *Server {
	s := &Server{logPath: filepath.Join(home, "log")}
	cmd := c.java(home, "Server", kind)
	var err error
	s.commands, err = cmd.StdinPipe()
	require.NoError(c.t, err)
	replies, err := cmd.StdoutPipe()
	require.NoError(c.t, err)
	s.replies = bufio.NewScanner(replies)
	s.Kill = startProcess(c.t, cmd, s.logPath)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("log of the %s in %s:\n%s", kind, home, s.log())
		}
	})
	return s
}

// startProcess returns a function that kills the process, which the end of the
// test does too.
func startProcess(t testing.TB, cmd *exec.Cmd, logPath string) (kill func()) {
	log, err := os.Create(logPath)
	require.NoError(t, err)
	defer log.Close()
	cmd.Stderr = log
	require.NoError(t, cmd.Start())
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill() // it may have ended by itself
		_ = cmd.Wait()
	})
	t.Cleanup(kill)
	return kill
}

// Activate makes a NameNode the active one.
func (s *Server) Activate(t testing.TB) { s.ask(t, "activate") }

// StandBy makes a NameNode refuse clients.
func (s *Server) StandBy(t testing.TB) { s.ask(t, "stand-by") }

// EnterSafeMode makes a NameNode read-only, as it is for a while after a restart.
func (s *Server) EnterSafeMode(t testing.TB) { s.ask(t, "safe-mode SAFEMODE_ENTER") }

// LeaveSafeMode makes a NameNode writable again.
func (s *Server) LeaveSafeMode(t testing.TB) { s.ask(t, "safe-mode SAFEMODE_LEAVE") }

// SetLease sets how long a NameNode lets a silent writer keep its file from
// other clients, which is normally a minute.
func (s *Server) SetLease(t testing.TB, lease time.Duration) {
	s.ask(t, fmt.Sprint("lease ", lease.Milliseconds()))
}

// SetQuota limits the names and the bytes below a folder.
func (s *Server) SetQuota(t testing.TB, dir string, names, bytes int64) {
	s.ask(t, fmt.Sprint("quota ", dir, " ", names, " ", bytes))
}

// MakeZone turns an empty folder into an encryption zone. Its key is named after the
// folder, and is that many bits of zeros.
func (s *Server) MakeZone(t testing.TB, dir string, bits int) {
	s.ask(t, fmt.Sprint("zone ", dir, " ", strings.ToLower(path.Base(dir)), " ", bits))
}

// HoldReports keeps a DataNode from telling the NameNodes of the blocks it receives.
func (s *Server) HoldReports(t testing.TB) { s.ask(t, "reports hold") }

// SendReports undoes HoldReports.
func (s *Server) SendReports(t testing.TB) { s.ask(t, "reports send") }

// Fsyncs returns how often a DataNode has synced a block to disk.
func (s *Server) Fsyncs(t testing.TB) int {
	n, err := strconv.Atoi(s.ask(t, "fsyncs"))
	require.NoError(t, err)
	return n
}

func (s *Server) ask(t testing.TB, command string) string {
	t.Helper()
	_, err := fmt.Fprintln(s.commands, command)
	answered := err == nil && s.replies.Scan()
	if !answered {
		t.Fatalf("the server did not answer %q:\n%s", command, s.log())
	}
	return s.replies.Text()
}

func (s *Server) log() string {
	text, err := os.ReadFile(s.logPath)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

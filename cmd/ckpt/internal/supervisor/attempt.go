package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
)

// An attempt is one start of the child.
type attempt struct {
	*supervisor
	saver    *checkpoint.Saver
	restarts int

	// resumed is in resumeDir. Both are zero on a fresh start.
	resumed   checkpoint.Info
	resumeDir string

	// These are valid once run has returned.
	saved   *checkpoint.Pending // the last commit that the child was told is safe
	lastErr error               // of the last commit
}

// restore fetches the newest good checkpoint. Only a store that answers, and is
// empty, gives a fresh start.
func (a *attempt) restore() error {
	dir := filepath.Join(a.Scratch, "resume")
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	part := checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: dir, Merge: a.Merge}}
	info, err := a.saver.LoadCheckpoint(a.stopping, part)
	switch {
	case errors.Is(err, checkpoint.ErrNoCheckpoint):
		a.Logger.Info("no checkpoint yet; starting fresh")
	case err != nil:
		return err
	default:
		a.resumed, a.resumeDir = info, dir
		a.Logger.Info("resuming", "checkpoint", info.Number, "step", info.Status.Step)
	}
	return nil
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
	var serving sync.WaitGroup
	defer serving.Wait()
	defer listener.Close()

	fenced, fence := context.WithCancel(context.Background())
	defer fence()
	serving.Go(func() {
		serveDeclarations(listener, func(d declaration) (checkpoint.Info, error) {
			info, err := a.commit(d)
			if errors.Is(err, checkpoint.ErrFenced) {
				fence()
			}
			return info, err
		})
	})

	if err := a.writeFacts(folder.path); err != nil {
		return 0, err
	}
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
	return a.superviseChild(child, fenced.Done()), nil
}

// commit returns once the folder is durable in the store or the Saver's cache.
func (a *attempt) commit(d declaration) (info checkpoint.Info, err error) {
	if isWithin(a.Scratch, d.Dir) {
		a.lastErr = fmt.Errorf("%s holds the restored checkpoint too; save into a subfolder, or move it with --scratch", d.Dir)
		return info, a.lastErr
	}
	part := checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: d.Dir}}
	// An error beside a Pending is an earlier upload's, which this one supersedes.
	pending, err := a.saver.SaveCheckpointAsync(a.aborting, d.Status, part)
	if pending != nil {
		info, err = pending.WaitLocal(a.aborting)
	}
	a.lastErr = err
	if err != nil {
		a.Logger.Warn("commit failed", "step", d.Status.Step, "error", err)
		return info, err
	}
	a.saved = pending
	return info, nil
}

// finishUploads waits for the last upload. It fails if the child was fenced, or
// ended in the belief that a checkpoint is in the store which is not.
func (a *attempt) finishUploads(code int) error {
	if errors.Is(a.lastErr, checkpoint.ErrFenced) {
		return a.lastErr
	}
	if a.saved != nil {
		_, err := a.saved.Wait(a.aborting)
		if errors.Is(err, context.Canceled) && a.aborting.Err() != nil {
			err = context.Cause(a.aborting)
		}
		if err != nil {
			return fmt.Errorf("finish the last upload: %w", err)
		}
	}
	if code == 0 && a.lastErr != nil {
		return fmt.Errorf("the child succeeded, but its last commit failed: %w", a.lastErr)
	}
	return nil
}

// writeFacts leaves in the folder run what a client library needs to know.
func (a *attempt) writeFacts(run string) error {
	facts := map[string]any{"rank": a.Rank, "world_size": a.WorldSize, "merge": a.Merge}
	if a.resumeDir != "" {
		facts["resumed"] = a.Describe(a.resumed)
	}
	encoded, err := json.Marshal(facts)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(run, factsName), encoded, 0o600)
}

func (a *attempt) childCommand(run string) *exec.Cmd {
	cmd := exec.Command(a.Command[0], a.Command[1:]...)
	cmd.Stdout, cmd.Stderr = a.Stdout, a.Stderr
	if a.Stdin != nil {
		cmd.Stdin = a.Stdin
	}
	cmd.Env = append(append(os.Environ(), a.Env...),
		RunVar+"="+run,
		"CKPT_RESUME="+a.resumeDir,
		fmt.Sprint("CKPT_STEP=", a.resumed.Status.Step),
		fmt.Sprint("CKPT_EPOCH=", a.resumed.Status.Epoch),
		fmt.Sprint("CKPT_RESTARTS=", a.restarts),
	)
	return cmd
}

// superviseChild forwards signals until the whole family has gone. The child may
// exit first, as a shell does on SIGTERM, while the trainer below it still saves.
func (a *attempt) superviseChild(child *family, fenced <-chan struct{}) int {
	var (
		code            int
		exited, killing bool
		grace, poll     <-chan time.Time
		aborted         = a.aborting.Done()
	)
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
				child.signal(sig)
			}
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
			case grace == nil:
				stop(syscall.SIGTERM) // what the child left behind must not overlap the next
			default:
				child.continueStop(tree)
			}
		}
	}
}

// No event reports that a process was orphaned, or that a family has gone.
const shortestPoll, longestPoll = 10 * time.Millisecond, 250 * time.Millisecond

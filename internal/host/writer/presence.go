package writer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/journal"
)

// Each writer on a machine has a presence file, named ROOT-HASH.RANDOM. The trainer
// locks one byte of it and its host another. The kernel drops such locks with their
// process, and a fork does not inherit them, so they show exactly who is alive.
const (
	trainerByte = 0
	hostByte    = 1
)

// Presences are the presence files that this process has locked. It cannot see its own locks,
// and would lose one by opening and closing the file again. The zero value is ready for use.
type Presences struct {
	mu   sync.Mutex
	held map[string]*os.File
}

// announce holds the host's lock until leave is called.
func (p *Presences) announce(name string) (_ *os.File, leave func() error, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, nil, err
	}
	if err := unix.FcntlFlock(file.Fd(), unix.F_SETLK, byteLock(hostByte)); err != nil {
		file.Close()
		return nil, nil, fmt.Errorf("lock %s: %w", name, err)
	}
	if p.held == nil {
		p.held = map[string]*os.File{}
	}
	p.held[name] = file
	return file, func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.held, name)
		return errors.Join(os.Remove(name), file.Close())
	}, nil
}

func byteLock(at int64) *unix.Flock_t { return &unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1} }

// waitForOrphans waits for the jobs of this root whose trainers have died, since
// opening the root would fence the saves that they are finishing.
func (p *Presences) waitForOrphans(ctx context.Context, own string, timeout time.Duration, logger *slog.Logger) {
	const poll, quietly = 10 * time.Millisecond, 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	warning := time.AfterFunc(quietly, func() { logger.Warn("waiting for the last save of a trainer that died on this host") })
	defer warning.Stop()
	for slices.ContainsFunc(otherWriters(own), p.isOrphan) {
		select {
		case <-time.After(poll):
		case <-ctx.Done():
			logger.Warn("the last save of a trainer that died has not ended, and will be fenced")
			return
		}
	}
}

// lastSeen returns how far the root's last trainer on this machine came, if its host died with it.
func (p *Presences) lastSeen(own string) (newest *journal.Point) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, name := range otherWriters(own) {
		if p.held[name] != nil {
			continue
		}
		if file, err := os.Open(name); err == nil {
			last := readPosition(file).Last
			if !isLocked(file, hostByte) && !last.Time.IsZero() && (newest == nil || last.Time.After(newest.Time)) {
				newest = &last
			}
			file.Close()
		}
	}
	return newest
}

// otherWriters returns the other presence files of the same root.
func otherWriters(own string) (names []string) {
	rootOf := func(name string) string { return name[:len(name)-len(filepath.Ext(name))] }
	entries, _ := os.ReadDir(filepath.Dir(own)) // without them, the others are merely fenced
	for _, entry := range entries {
		name := filepath.Join(filepath.Dir(own), entry.Name())
		if name != own && rootOf(name) == rootOf(own) {
			names = append(names, name)
		}
	}
	return names
}

// isOrphan reports whether only the host is alive. It removes the file if neither is.
func (p *Presences) isOrphan(name string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if own := p.held[name]; own != nil {
		return !isLocked(own, trainerByte)
	}
	file, err := os.Open(name)
	if err != nil {
		return false
	}
	defer file.Close()
	if isLocked(file, trainerByte) {
		return false
	}
	if isLocked(file, hostByte) {
		return true
	}
	_ = os.Remove(name) // another host may have been quicker
	return false
}

func isLocked(file *os.File, at int64) bool {
	lock := byteLock(at)
	return unix.FcntlFlock(file.Fd(), unix.F_GETLK, lock) == nil && lock.Type != unix.F_UNLCK
}

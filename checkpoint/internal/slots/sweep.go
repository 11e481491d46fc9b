package slots

import (
	"errors"
	"fmt"
	iofs "io/fs"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Lifetime is how long other jobs leave the saves of a killed job for its restart.
const Lifetime = time.Hour

func userDir(dir string) string { return filepath.Join(dir, fmt.Sprint("ckpt-", os.Geteuid())) }

// MakePrivate returns this user's folder in dir. It refuses one that another user could read or fill.
func MakePrivate(dir string) (string, error) {
	if err := os.MkdirAll(userDir(dir), 0o700); err != nil {
		return "", fmt.Errorf("make the folder for saves to memory: %w", err)
	}
	return userDir(dir), checkPrivate(userDir(dir))
}

func checkPrivate(dir string) error {
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return fmt.Errorf("%s is not a folder of this user's, so saves to memory would not be private; remove it", dir)
	}
	if info.Mode().Perm() != 0o700 {
		return os.Chmod(dir, 0o700) // as after Kubernetes has applied an fsGroup
	}
	return nil
}

// lockShared makes dir, and keeps Sweep from it until the file is closed or the process dies.
func lockShared(dir string) (*os.File, error) {
	for {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		file, err := lock(dir, unix.LOCK_SH)
		if !errors.Is(err, iofs.ErrNotExist) {
			return file, err
		}
	}
}

func lockAlone(dir string) (*os.File, error) { return lock(dir, unix.LOCK_EX|unix.LOCK_NB) }

// lock returns ErrNotExist if dir was removed before the lock was granted.
func lock(dir string, how int) (*os.File, error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	var locked, named os.FileInfo
	err = unix.Flock(int(file.Fd()), how)
	if err == nil {
		locked, err = file.Stat()
	}
	if err == nil {
		named, err = os.Stat(dir)
	}
	if err == nil && !os.SameFile(locked, named) {
		err = iofs.ErrNotExist
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// A Leftover is what a job that no longer runs has left for one root.
type Leftover struct {
	Path  string
	Bytes int64
	// Age is the time since it was last written.
	Age time.Duration
}

// Sweep frees those of this user's leftovers in dir for which mayFree is true.
func Sweep(dir string, mayFree func(Leftover) bool) error {
	if _, err := os.Stat(dir); err != nil {
		return err
	}
	if err := checkPrivate(userDir(dir)); errors.Is(err, iofs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	entries, failure := os.ReadDir(userDir(dir))
	for _, entry := range entries {
		if !isFolderName(entry.Name()) {
			continue
		}
		left := Leftover{Path: filepath.Join(userDir(dir), entry.Name()), Age: math.MaxInt64}
		lock, err := lockAlone(left.Path)
		if err != nil {
			continue // it is in use, or gone
		}
		left.Bytes = measure(left.Path)
		walk(left.Path, func(info iofs.FileInfo) { left.Age = min(left.Age, time.Since(info.ModTime())) })
		if mayFree(left) {
			err = os.RemoveAll(left.Path)
		}
		failure = errors.Join(failure, err, lock.Close())
	}
	return failure
}

var isFolderName = regexp.MustCompile(`^[0-9a-f]{24}\.[0-9a-f]{32}$`).MatchString

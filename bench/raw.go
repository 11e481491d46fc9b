//go:build linux

package main

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/mem"
)

// measureRaw finds the machine's limits for so many bytes: one preallocated file
// with eight direct requests of 4 MiB in flight, and a memcpy on all cores.
func measureRaw(dir string, size int64) (sample, error) {
	const request, depth, window = 4 << 20, 8, 1 << 30
	root, err := os.MkdirTemp(dir, "raw")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(root)
	memory, err := mem.Map(2 * window)
	if err != nil {
		return nil, err
	}
	defer mem.Unmap(memory)
	for i := 0; i < len(memory); i += mem.PageSize {
		memory[i] = 1
	}
	inParallel := func(workers int, transfer func(p []byte, offset int64) (int, error)) error {
		var group errgroup.Group
		var next atomic.Int64
		for range workers {
			group.Go(func() (err error) {
				for offset := next.Add(request) - request; offset < size && err == nil; offset = next.Add(request) - request {
					_, err = transfer(memory[offset%window:][:request], offset)
				}
				return err
			})
		}
		return group.Wait()
	}
	file, err := os.OpenFile(filepath.Join(root, "raw"), os.O_RDWR|os.O_CREATE|unix.O_DIRECT, 0o666)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	unix.Sync()

	var s stopwatch
	result := sample{}
	result[save] = s.time(func() error {
		return errors.Join(unix.Fallocate(int(file.Fd()), 0, 0, size), inParallel(depth, file.WriteAt), file.Sync())
	})
	result[cold] = s.time(func() error { return inParallel(depth, file.ReadAt) })
	result[stall] = s.time(func() error {
		return inParallel(runtime.GOMAXPROCS(0), func(p []byte, offset int64) (int, error) {
			return copy(memory[window+offset%window:], p), nil
		})
	})
	return result, s.err
}

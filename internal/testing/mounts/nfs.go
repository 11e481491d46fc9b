// Package mounts models the ways in which mounted file systems break the contract
// of [fs.DirFS]. Each model wraps the store that plays the server, and they can be
// stacked. They follow the manuals and sources, and have not been compared with
// real mounts.
package mounts

import (
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"maps"
	"path"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/ckpt/ckpt/fs"
)

// missLifetime is the default acdirmin of nfs(5).
const missLifetime = 30 * time.Second

// CachedMisses models one NFS client, so wrap the server once for each host. A
// failed lookup is believed for 30 seconds by the clock now, unless this client
// lists the parent or creates the name. As in the kernel, what is remembered is the
// first element of the path that was missing, and it hides everything below it.
func CachedMisses(server fs.DirFS, now func() time.Time) fs.DirFS {
	return &cachedMisses{DirFS: server, now: now, missed: map[string]time.Time{}}
}

type cachedMisses struct {
	fs.DirFS
	now func() time.Time

	mu     sync.Mutex // never held during a call to the server, which a test may pause
	missed map[string]time.Time
}

func isAtOrBelow(name, dir string) bool { return name == dir || strings.HasPrefix(name, dir+"/") }

func (c *cachedMisses) believesMissing(name string) bool {
	now := c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; name != path.Dir(name); name = path.Dir(name) {
		if at, ok := c.missed[name]; ok && now.Sub(at) < missLifetime {
			return true
		}
	}
	return false
}

func (c *cachedMisses) rememberMiss(ctx context.Context, name string) {
	for path.Dir(name) != "." {
		if _, err := c.DirFS.Stat(ctx, path.Dir(name)); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		name = path.Dir(name)
	}
	now := c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.missed[name] = now
}

func (c *cachedMisses) forgetMisses(match func(missed string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.missed, func(missed string, _ time.Time) bool { return match(missed) })
}

// forgetMissesAround is for a name that this client makes, along with its parents.
func (c *cachedMisses) forgetMissesAround(name string) {
	c.forgetMisses(func(missed string) bool { return isAtOrBelow(name, missed) || isAtOrBelow(missed, name) })
}

// lookUp runs a call that needs name, unless that is believed to be missing.
func (c *cachedMisses) lookUp(ctx context.Context, name string, call func() error) error {
	if c.believesMissing(name) {
		return &iofs.PathError{Op: "look up", Path: name, Err: fs.ErrNotExist}
	}
	err := call()
	if errors.Is(err, fs.ErrNotExist) {
		c.rememberMiss(ctx, name)
	}
	return err
}

func (c *cachedMisses) Open(ctx context.Context, name string, offset, length int64) (r io.ReadCloser, err error) {
	err = c.lookUp(ctx, name, func() error {
		r, err = c.DirFS.Open(ctx, name, offset, length)
		return err
	})
	return r, err
}

func (c *cachedMisses) Stat(ctx context.Context, name string) (entry fs.Entry, err error) {
	err = c.lookUp(ctx, name, func() error {
		entry, err = c.DirFS.Stat(ctx, name)
		return err
	})
	return entry, err
}

func (c *cachedMisses) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	if exists, err := fs.Exists(ctx, c, dir); !exists {
		return nil, err
	}
	entries, err := c.DirFS.List(ctx, dir)
	if err == nil {
		c.forgetMisses(func(missed string) bool { return path.Dir(missed) == dir })
	}
	return entries, err
}

func (c *cachedMisses) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	defer c.forgetMissesAround(name)
	return c.DirFS.Create(ctx, name, sizeHint, write)
}

func (c *cachedMisses) Mkdir(ctx context.Context, dir string) error {
	defer c.forgetMisses(func(missed string) bool { return isAtOrBelow(dir, missed) })
	return c.DirFS.Mkdir(ctx, dir)
}

func (c *cachedMisses) Rename(ctx context.Context, from, to string) error {
	defer c.forgetMissesAround(to)
	return c.lookUp(ctx, from, func() error { return c.DirFS.Rename(ctx, from, to) })
}

func (c *cachedMisses) Remove(ctx context.Context, name string) error {
	if c.believesMissing(name) {
		return nil
	}
	return c.DirFS.Remove(ctx, name)
}

// StaleReads models NFS as [fs.Local] presents it: once an open file has lost its
// name, a read fails with an error that matches both syscall.ESTALE and
// fs.ErrNotExist. Each read that would return bytes calls Stat on server.
func StaleReads(server fs.DirFS) fs.DirFS { return staleReads{server} }

type staleReads struct{ fs.DirFS }

func (m staleReads) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	r, err := m.DirFS.Open(ctx, name, offset, length)
	if err != nil {
		return nil, err
	}
	return &staleReader{ReadCloser: r, ctx: ctx, server: m.DirFS, name: name}, nil
}

type staleReader struct {
	io.ReadCloser
	ctx    context.Context
	server fs.FS
	name   string
	err    error // final, once set
}

func (r *staleReader) Read(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	n, err := r.ReadCloser.Read(p)
	if n == 0 {
		return 0, err
	}
	_, r.err = r.server.Stat(r.ctx, r.name)
	if errors.Is(r.err, fs.ErrNotExist) {
		r.err = fmt.Errorf("read %s: %w: %w", r.name, syscall.ESTALE, fs.ErrNotExist)
	}
	if r.err != nil {
		return 0, r.err
	}
	return n, err
}

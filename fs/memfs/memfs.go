// Package memfs holds stores in memory. For tests, they can fill up, crash and lose power.
package memfs

import (
	"bytes"
	"context"
	"errors"
	"io"
	iofs "io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/ckpt/ckpt/fs"
)

// ErrCrashed is what every call returns on a store that has crashed.
var ErrCrashed = errors.New("memfs: the machine has crashed")

// A Bucket is an in-memory object store.
type Bucket struct{ *memory }

// NewBucket returns an empty Bucket.
func NewBucket() *Bucket { return &Bucket{newMemory(false)} }

// Crash makes every later call on b fail, and returns the store that a new
// process would find.
func (b *Bucket) Crash() *Bucket { return &Bucket{b.crash(false)} }

// A Disk is an in-memory [fs.DirFS]. A file's bytes are visible as they are
// written, but synced only when its Create is about to return.
type Disk struct{ *memory }

// NewDisk returns an empty Disk.
func NewDisk() *Disk { return &Disk{newMemory(true)} }

// Crash makes every later call on d fail, and returns the disk that a new process
// would find, partial files included.
func (d *Disk) Crash() *Disk { return &Disk{d.crash(false)} }

// PowerCut is Crash, except that unsynced bytes are lost.
func (d *Disk) PowerCut() *Disk { return &Disk{d.crash(true)} }

// Mkdir implements [fs.DirFS].
func (d *Disk) Mkdir(ctx context.Context, dir string) error {
	return d.runLocked(ctx, "mkdir", dir, func() error {
		_, err := d.mkdirAll(dir)
		return err
	})
}

// Rename implements [fs.DirFS].
func (d *Disk) Rename(ctx context.Context, from, to string) error {
	return d.runLocked(ctx, "rename", to, func() error {
		source, err := d.findNode(from)
		if err != nil {
			return err
		}
		parent, err := d.mkdirAll(path.Dir(to))
		if err != nil {
			return err
		}
		if target := parent.children[path.Base(to)]; target != nil {
			if len(target.children) > 0 || target.isDir() != source.isDir() {
				return fs.ErrExist
			}
		}
		d.unlink(from)
		parent.children[path.Base(to)] = source
		return nil
	})
}

type node struct {
	children map[string]*node // nil for a file
	data     []byte
	unsynced bool
}

func newDir() *node         { return &node{children: map[string]*node{}} }
func (n *node) isDir() bool { return n.children != nil }

func (n *node) size() int64 {
	total := int64(len(n.data))
	for _, child := range n.children {
		total += child.size()
	}
	return total
}

func (n *node) clone(dropUnsynced bool) *node {
	clone := &node{data: slices.Clip(n.data), unsynced: n.unsynced, children: maps.Clone(n.children)}
	if n.unsynced && dropUnsynced {
		clone.data = nil
	}
	for name, child := range n.children {
		clone.children[name] = child.clone(dropUnsynced)
	}
	return clone
}

type memory struct {
	hasDirs bool

	mu       sync.Mutex
	root     *node
	capacity int64
	crashed  bool
}

func newMemory(hasDirs bool) *memory { return &memory{hasDirs: hasDirs, root: newDir(), capacity: -1} }

// String implements [fs.FS].
func (m *memory) String() string { return "memory:" }

// Used returns the bytes that all files hold.
func (m *memory) Used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.root.size()
}

// SetCapacity makes writes beyond a total of so many bytes fail with ENOSPC.
// A negative capacity is no limit.
func (m *memory) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

func (m *memory) crash(dropUnsynced bool) *memory {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.crashed = true
	return &memory{hasDirs: m.hasDirs, root: m.root.clone(dropUnsynced), capacity: m.capacity}
}

func (m *memory) runLocked(ctx context.Context, op, name string, action func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := errors.Join(ctx.Err(), fs.CheckName(name))
	if m.crashed {
		err = ErrCrashed
	}
	if err == nil {
		err = action()
	}
	if err != nil {
		return &iofs.PathError{Op: op, Path: name, Err: err}
	}
	return nil
}

func elements(name string) []string {
	if name == "." {
		return nil
	}
	return strings.Split(name, "/")
}

func (m *memory) findNode(name string) (*node, error) {
	n := m.root
	for _, element := range elements(name) {
		n = n.children[element]
		if n == nil {
			return nil, fs.ErrNotExist
		}
	}
	return n, nil
}

func (m *memory) mkdirAll(dir string) (*node, error) {
	n := m.root
	for _, element := range elements(dir) {
		if n.children[element] == nil {
			n.children[element] = newDir()
		}
		n = n.children[element]
		if !n.isDir() {
			return nil, syscall.ENOTDIR
		}
	}
	return n, nil
}

func (m *memory) link(name string, file *node) error {
	if _, err := m.findNode(name); err == nil {
		return fs.ErrExist
	}
	parent, err := m.mkdirAll(path.Dir(name))
	if err == nil {
		parent.children[path.Base(name)] = file
	}
	return err
}

func (m *memory) unlink(name string) {
	if name == "." {
		m.root = newDir()
	} else if parent, err := m.findNode(path.Dir(name)); err == nil && parent.isDir() {
		delete(parent.children, path.Base(name))
		if !m.hasDirs && len(parent.children) == 0 {
			m.unlink(path.Dir(name))
		}
	}
}

func (m *memory) checkRoom(bytes int) error {
	if bytes > 0 && m.capacity >= 0 && m.root.size()+int64(bytes) > m.capacity {
		return syscall.ENOSPC
	}
	return nil
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// Create implements [fs.FS].
func (m *memory) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	if m.hasDirs {
		return m.createInPlace(ctx, name, write)
	}
	data := bytes.NewBuffer(make([]byte, 0, max(sizeHint, 0)))
	if err := write(data); err != nil {
		return err
	}
	return m.runLocked(ctx, "create", name, func() error {
		if err := m.checkRoom(data.Len()); err != nil {
			return err
		}
		return m.link(name, &node{data: data.Bytes()})
	})
}

func (m *memory) createInPlace(ctx context.Context, name string, write func(io.Writer) error) error {
	file := &node{unsynced: true}
	if err := m.runLocked(ctx, "create", name, func() error { return m.link(name, file) }); err != nil {
		return err
	}
	err := write(writerFunc(func(p []byte) (int, error) {
		err := m.runLocked(ctx, "write", name, func() error {
			if err := m.checkRoom(len(p)); err != nil {
				return err
			}
			file.data = append(file.data, p...)
			return nil
		})
		if err != nil {
			return 0, err
		}
		return len(p), nil
	}))
	if err == nil {
		err = m.runLocked(ctx, "sync", name, func() error {
			file.unsynced = false
			return nil
		})
	}
	if err != nil {
		_ = m.Remove(context.WithoutCancel(ctx), name) // fails only after a crash, which leaves the part
	}
	return err
}

// Open implements [fs.FS].
func (m *memory) Open(ctx context.Context, name string, offset, length int64) (r io.ReadCloser, err error) {
	err = m.runLocked(ctx, "open", name, func() error {
		file, err := m.findNode(name)
		if err != nil {
			return err
		}
		if file.isDir() || offset < 0 {
			return fs.ErrInvalid
		}
		data := file.data[min(offset, int64(len(file.data))):]
		if length >= 0 && length < int64(len(data)) {
			data = data[:length]
		}
		r = io.NopCloser(bytes.NewReader(data))
		return nil
	})
	return r, err
}

func (n *node) entry(name string) fs.Entry {
	return fs.Entry{Name: name, Size: int64(len(n.data)), IsDir: n.isDir()}
}

// Stat implements [fs.FS].
func (m *memory) Stat(ctx context.Context, name string) (entry fs.Entry, err error) {
	err = m.runLocked(ctx, "stat", name, func() error {
		n, err := m.findNode(name)
		if err == nil {
			entry = n.entry(path.Base(name))
		}
		return err
	})
	return entry, err
}

// List implements [fs.FS].
func (m *memory) List(ctx context.Context, dir string) (entries []fs.Entry, err error) {
	err = m.runLocked(ctx, "list", dir, func() error {
		n, err := m.findNode(dir)
		if err != nil {
			return nil
		}
		if !n.isDir() {
			return syscall.ENOTDIR
		}
		for _, name := range slices.Sorted(maps.Keys(n.children)) {
			entries = append(entries, n.children[name].entry(name))
		}
		return nil
	})
	return entries, err
}

// Remove implements [fs.FS].
func (m *memory) Remove(ctx context.Context, name string) error {
	return m.runLocked(ctx, "remove", name, func() error {
		m.unlink(name)
		return nil
	})
}

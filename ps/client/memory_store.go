package client

import (
	"bytes"
	"context"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ckpt/ckpt/fs"
)

// A memoryStore is an object store in memory. A trainer's parts pass through one, so that
// they are captured, checked and staged exactly as by any other Saver.
type memoryStore struct {
	mu    sync.Mutex
	files map[string][]byte
}

func newMemoryStore() *memoryStore { return &memoryStore{files: map[string][]byte{}} }

func (m *memoryStore) String() string { return "the trainer's state" }

func (m *memoryStore) Create(_ context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	data := bytes.NewBuffer(make([]byte, 0, max(sizeHint, 0)))
	if err := write(data); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := m.files[name]; ok {
		return fs.ErrExist
	}
	m.files[name] = data.Bytes()
	return nil
}

func (m *memoryStore) Open(_ context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	data, ok := m.files[name]
	if !ok {
		return nil, fs.ErrNotExist
	}
	data = data[min(offset, int64(len(data))):]
	if length >= 0 {
		data = data[:min(length, int64(len(data)))]
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

func (m *memoryStore) Stat(_ context.Context, name string) (fs.Entry, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	data, isFile := m.files[name]
	if !isFile && name != "." && len(m.children(name)) == 0 {
		return fs.Entry{}, fs.ErrNotExist
	}
	return fs.Entry{Name: name[strings.LastIndex(name, "/")+1:], Size: int64(len(data)), IsDir: !isFile}, nil
}

func (m *memoryStore) List(_ context.Context, dir string) ([]fs.Entry, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.children(dir)), func(a, b fs.Entry) int { return strings.Compare(a.Name, b.Name) }), nil
}

func (m *memoryStore) children(dir string) map[string]fs.Entry {
	entries := map[string]fs.Entry{}
	for name, data := range m.files {
		if rest, ok := below(name, dir); ok {
			entry := fs.Entry{}
			entry.Name, _, entry.IsDir = strings.Cut(rest, "/")
			if !entry.IsDir {
				entry.Size = int64(len(data))
			}
			entries[entry.Name] = entry
		}
	}
	return entries
}

func (m *memoryStore) Remove(_ context.Context, name string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.files, func(file string, _ []byte) bool {
		_, within := below(file, name)
		return within || file == name
	})
	return nil
}

func below(name, dir string) (rest string, ok bool) {
	if dir == "." {
		return name, true
	}
	return strings.CutPrefix(name, dir+"/")
}

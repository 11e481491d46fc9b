package ledger

import (
	"context"
	"errors"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// maxRememberedBytes bounds a Memory, counting each record by its size as stored.
const maxRememberedBytes = 32 << 20

// A Memory holds records that have been read, and that never change. When it is full it
// starts again. The zero value is empty, and a nil one remembers nothing.
type Memory struct {
	mu      sync.Mutex
	records map[string]remembered // by path
	bytes   int
}

type remembered struct {
	value any
	size  int
}

func (m *Memory) remember(name string, value any, size int) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.records == nil || m.bytes+size > maxRememberedBytes {
		m.records, m.bytes = map[string]remembered{}, 0
	}
	m.records[name] = remembered{value, size}
	m.bytes += size
}

func (m *Memory) recall(name string) (remembered, bool) {
	if m == nil {
		return remembered{}, false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	record, ok := m.records[name]
	return record, ok
}

func (m *Memory) forget(name string) {
	if record, ok := m.recall(name); ok {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.records, name)
		m.bytes -= record.size
	}
}

func (m *Memory) rememberSlot(slot Slot, size int) {
	if slot.Record() != nil {
		m.remember(format.ManifestPath(slot.Number), slot, size)
	}
}

// recall returns what n held, provided that its manifest is still there.
func (s Slots) recall(ctx context.Context, n int64) (_ Slot, ok bool, _ error) {
	name := format.ManifestPath(n)
	record, ok := s.memory.recall(name)
	if !ok {
		return Slot{}, false, nil
	}
	entry, err := s.tree.FS.Stat(ctx, name)
	if err == nil && entry.Size == int64(record.size) {
		return record.value.(Slot), true, nil
	}
	s.memory.forget(name)
	if errors.Is(err, fs.ErrNotExist) {
		return Slot{}, false, nil
	}
	return Slot{}, false, err
}

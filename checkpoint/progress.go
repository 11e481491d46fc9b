package checkpoint

import (
	"io"
	"sync"
)

// Progress is how many bytes a save, load, check or copy has moved. Total is an
// estimate, and never less than Done.
type Progress struct{ Done, Total int64 }

// A meter reports the progress of one operation. A nil meter reports nothing.
type meter struct {
	mu       sync.Mutex
	progress Progress
	report   func(Progress)
}

func (s Store) newMeter() *meter {
	if s.Progress == nil {
		return nil
	}
	return &meter{report: s.Progress}
}

func (m *meter) expect(bytes int64) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.progress.Total += bytes
	}
}

func (m *meter) advance(bytes int64) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.progress.Done += bytes
		m.report(Progress{m.progress.Done, max(m.progress.Done, m.progress.Total)})
	}
}

func (m *meter) watch(w io.Writer) io.Writer {
	if m == nil {
		return w
	}
	return meteredWriter{w, m}
}

type meteredWriter struct {
	next  io.Writer
	meter *meter
}

func (w meteredWriter) Write(p []byte) (int, error) {
	n, err := w.next.Write(p)
	w.meter.advance(int64(n))
	return n, err
}

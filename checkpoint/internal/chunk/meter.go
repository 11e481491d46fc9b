package chunk

import (
	"io"
	"sync"
)

// A Meter counts the bytes of one operation. A nil Meter counts nothing.
type Meter struct {
	mu          sync.Mutex
	done, total int64
	report      func(done, total int64)
}

// NewMeter returns a Meter that calls report often, but never concurrently.
func NewMeter(report func(done, total int64)) *Meter { return &Meter{report: report} }

// Expect adds to the estimated total.
func (m *Meter) Expect(bytes int64) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.total += bytes
	}
}

func (m *Meter) advance(bytes int64) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.done += bytes
		m.report(m.done, max(m.done, m.total))
	}
}

func (m *Meter) watch(w io.Writer) io.Writer {
	if m == nil {
		return w
	}
	return meteredWriter{w, m}
}

type meteredWriter struct {
	next  io.Writer
	meter *Meter
}

func (w meteredWriter) Write(p []byte) (int, error) {
	n, err := w.next.Write(p)
	w.meter.advance(int64(n))
	return n, err
}

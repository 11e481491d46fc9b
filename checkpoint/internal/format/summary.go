package format

import (
	"slices"
	"time"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Summary is what a manifest says of its checkpoint as a whole. It is small enough to
// send to every rank.
type Summary struct {
	Number    int64
	UUID      string
	Time      time.Time
	Status    trainstatus.Status
	WorldSize int
	Timing    Timing
	Origin    Origin
	Health    health.Report
	// Bytes is the size of the files as written, and StoredBytes the room that they take.
	Bytes, StoredBytes int64
	// Ancestors are in ascending order.
	Ancestors []int64
	// IsEmptyFolder means that a folder was saved, and that no rank saved any file.
	IsEmptyFolder bool
}

// Summarize returns the Summary of m.
func (m *Manifest) Summarize() Summary {
	s := Summary{
		Number: m.Number, UUID: m.UUID, Time: m.Time, Status: m.Status, WorldSize: m.WorldSize,
		Timing: m.Timing, Origin: m.Origin, Health: m.Health, Ancestors: m.AncestorNumbers(),
	}
	files := m.Files()
	s.IsEmptyFolder = len(files) == 0 && slices.ContainsFunc(m.Shares, func(s Share) bool { return s.Kind == DirKind })
	for _, file := range files {
		s.Bytes += file.Content().Size
	}
	for _, object := range m.Objects() {
		s.StoredBytes += object.Size
	}
	return s
}

// AncestorNumbers returns the numbers of m's ancestors, in ascending order.
func (m *Manifest) AncestorNumbers() (numbers []int64) {
	for _, a := range m.Ancestors {
		numbers = append(numbers, a.Number)
	}
	slices.Sort(numbers)
	return numbers
}

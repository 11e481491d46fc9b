// Package finite looks for NaNs and infinities in the bytes of a file as they stream past.
package finite

import (
	"github.com/ckpt/ckpt/health"
)

// Report places what was found in a rank's share of a part. A replica's Finding keeps its own rank.
func Report(part string, rank int, findings []health.Finding) health.Report {
	report := health.Report{Scanned: true}
	for _, f := range findings {
		f.Part = part
		if !f.Differs {
			f.Rank = rank
		}
		report.Findings = append(report.Findings, f)
	}
	return health.Join(report)
}

// An Array is a run of elements in a file.
type Array struct {
	Name string
	// DType is as safetensors names it. Any that is not a float is passed over.
	DType        string
	Offset, Size int64
	Role         health.Role
}

// Arrays returns a Scanner of a file that holds them, in this order.
func Arrays(arrays ...Array) health.Scanner { return &arrayScanner{arrays: arrays} }

type arrayScanner struct {
	arrays   []Array // those that have not ended
	at       int64
	elements elements // of the first of arrays
	count    count
	findings []health.Finding
}

func (s *arrayScanner) Write(data []byte) (int, error) {
	start := s.at
	s.at += int64(len(data))
	for len(s.arrays) > 0 && s.arrays[0].Offset < s.at {
		array := &s.arrays[0]
		end := array.Offset + array.Size
		t := floatTypes[array.DType]
		if t != nil && end > start {
			s.elements.scan(t, data[max(0, array.Offset-start):min(end, s.at)-start], s.count.add)
		}
		if end > s.at {
			break
		}
		if s.count.nans+s.count.infinities > 0 {
			s.findings = append(s.findings, s.count.judge(array.Name, array.Role, s.elements.seen))
		}
		s.arrays, s.elements, s.count = s.arrays[1:], elements{}, count{}
	}
	return len(data), nil
}

func (s *arrayScanner) Findings() []health.Finding { return s.findings }

// elements follows a stream of floats, which writes may cut anywhere.
type elements struct {
	seen int64
	// cut holds the first bytes of an element that the last write has cut.
	cut    [8]byte
	cutLen int
}

// scan passes visit every element that is not finite, and some of those near it.
func (e *elements) scan(t *floatType, data []byte, visit func(index int64, c class)) {
	if e.cutLen > 0 {
		n := copy(e.cut[e.cutLen:t.size], data)
		data, e.cutLen = data[n:], e.cutLen+n
		if e.cutLen < t.size {
			return
		}
		visit(e.seen, t.classify(e.cut[:]))
		e.seen++
	}
	for len(data) >= t.size {
		skipped := skipFinite(data, &t.test)
		data, e.seen = data[skipped:], e.seen+int64(skipped/t.size)
		for range min(blockSize, len(data)) / t.size {
			visit(e.seen, t.classify(data))
			data, e.seen = data[t.size:], e.seen+1
		}
	}
	e.cutLen = copy(e.cut[:], data)
}

// A count is of one array. Its ordinary values, which are finite and not zero, are only a sample.
type count struct{ nans, infinities, ordinary int64 }

func (c *count) add(_ int64, element class) {
	switch element {
	case notANumber:
		c.nans++
	case infinite:
		c.infinities++
	case ordinary:
		c.ordinary++
	}
}

func (c count) judge(name string, role health.Role, values int64) health.Finding {
	f := health.Finding{Name: name, NaNs: c.nans, Infinities: c.infinities, Values: values}
	// Masks and initial bounds are infinite in many places, or else zero. An overflow strikes here and there.
	isMask := c.nans == 0 && (c.ordinary == 0 || 4*c.infinities >= values)
	isLost := values > 1 && c.nans+c.infinities == values // as weights soon are, once they have diverged
	switch {
	case role == health.Exempt || role == health.Masked && c.nans == 0 || isMask && role != health.Weights:
		f.Severity = health.Expected
	case role == health.Model || role == health.Weights || role != health.Other && isLost:
		f.Severity = health.Diverged
	case isLost:
		f.Severity = health.Suspect
	default:
		f.Severity = health.Minor
	}
	return f
}

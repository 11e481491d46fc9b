package finite

import "github.com/ckpt/ckpt/health"

// A RecordLayout counts the float32s in each record of a table: first its key, which is no
// number, then its weights, and then the rest.
type RecordLayout struct{ Key, Weights, Total int }

// Records returns a Scanner of a file of records. Their rest may overflow to infinity
// while the table trains on, so that alone is only Minor.
func Records(name string, layout RecordLayout) health.Scanner {
	return &recordScanner{name: name, layout: layout}
}

type recordScanner struct {
	name        string
	layout      RecordLayout
	elements    elements
	count       count
	hasDiverged bool
}

func (s *recordScanner) Write(data []byte) (int, error) {
	s.elements.scan(floatTypes["F32"], data, s.visit)
	return len(data), nil
}

func (s *recordScanner) visit(index int64, element class) {
	if element != notANumber && element != infinite {
		return
	}
	if column := int(index%int64(s.layout.Total)) - s.layout.Key; column >= 0 {
		s.count.add(index, element)
		s.hasDiverged = s.hasDiverged || element == notANumber || column < s.layout.Weights
	}
}

func (s *recordScanner) Findings() []health.Finding {
	if s.count == (count{}) {
		return nil
	}
	values := s.elements.seen / int64(s.layout.Total) * int64(s.layout.Total-s.layout.Key)
	f := health.Finding{Severity: health.Minor, Name: s.name, NaNs: s.count.nans, Infinities: s.count.infinities, Values: values}
	if s.hasDiverged {
		f.Severity = health.Diverged
	}
	return []health.Finding{f}
}

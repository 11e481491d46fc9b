package format

import (
	"encoding/json"
	"fmt"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	// MaxAnnotations is the most that one checkpoint can have.
	MaxAnnotations     = 10_000
	maxAnnotationBytes = 1 << 20
)

// An Annotation adds to a committed checkpoint's metrics and labels.
type Annotation struct {
	// Nonce tells this annotation from a rival's that says the same.
	Nonce   string              `json:"nonce"`
	Metrics trainstatus.Metrics `json:"metrics,omitempty"`
	Labels  map[string]string   `json:"labels,omitempty"`
	// Health is for a checkpoint whose manifest has none.
	Health health.Report `json:"health,omitzero"`
	// Problem says why a stored annotation cannot be read. It matches ErrCorrupt.
	Problem error `json:"-"`
}

// Encode returns the annotation with a checksum, as it is stored.
func (a Annotation) Encode() ([]byte, error) {
	if err := (trainstatus.Status{Metrics: a.Metrics, Labels: a.Labels}).Validate(); err != nil {
		return nil, err
	}
	data, err := encodeWithChecksum(a)
	if len(data) > maxAnnotationBytes {
		return nil, fmt.Errorf("an annotation may take at most %d MiB", maxAnnotationBytes>>20)
	}
	return data, err
}

// DecodeAnnotation parses what is stored under name.
func DecodeAnnotation(name string, data []byte) (a Annotation) {
	if len(data) > maxAnnotationBytes || !hasRightChecksum(data) || json.Unmarshal(data, &a) != nil {
		return Annotation{Problem: Corruptf("%s: checksum mismatch", name)}
	}
	return a
}

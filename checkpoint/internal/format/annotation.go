package format

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"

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

// AddTo gives a status the annotation's metrics and labels.
func (a Annotation) AddTo(status *trainstatus.Status) {
	status.Metrics, status.Labels = merged(status.Metrics, a.Metrics), merged(status.Labels, a.Labels)
}

// merged changes neither map, since a Saver keeps the first from one prune to the next.
func merged[M ~map[string]V, V any](old, added M) M {
	if len(added) == 0 {
		return old
	}
	result := make(M, len(old)+len(added))
	maps.Copy(result, old)
	maps.Copy(result, added)
	return result
}

// Gained returns what has changed from saved to original, and not from saved to duplicate.
func Gained(saved, original, duplicate trainstatus.Status) Annotation {
	return Annotation{Metrics: gained(saved.Metrics, original.Metrics, duplicate.Metrics), Labels: gained(saved.Labels, original.Labels, duplicate.Labels)}
}

func gained[M ~map[string]V, V cmp.Ordered](saved, original, duplicate M) M {
	isAsSaved := func(values M, name string) bool {
		old, wasThere := saved[name]
		value, isThere := values[name]
		return wasThere == isThere && cmp.Compare(old, value) == 0
	}
	changes := M{}
	for name, value := range original {
		if !isAsSaved(original, name) && isAsSaved(duplicate, name) {
			changes[name] = value
		}
	}
	return changes
}

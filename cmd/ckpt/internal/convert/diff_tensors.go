package convert

import (
	"bytes"
	"context"
	"io"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/numbers"
)

// compareStep is how many numbers are compared at a time.
const compareStep = 16 << 10

// A TensorChange is a tensor, or an array of a dense table, that differs. Before
// and After give its dtype and shape.
type TensorChange struct {
	Change
	// Drift is nil if the tensor was removed or its dtype is not decoded. If it was
	// added or reshaped, Drift counts only NaNs and infinities.
	Drift *Drift `json:"drift,omitempty"`
}

// comparableArrays reports whether two arrays can be compared element by element.
func comparableArrays(a, b array) bool {
	from, to := numbers.Types[a.dtype], numbers.Types[b.dtype]
	sameCount := from.Size > 0 && to.Size > 0 && a.size/int64(from.Size) == b.size/int64(to.Size)
	return a.hasShapeOf(b) && (a.dtype == b.dtype || sameCount)
}

func (d *Diff) compareArrays(ctx context.Context, beforeList, afterList []array) error {
	position := max(uniqueName(beforeList, nameWithPart), uniqueName(afterList, nameWithPart))
	before, after := byName(beforeList, position), byName(afterList, position)
	names := unionOfKeys(before, after)

	// Each side is read as one stream, in the order that the loop below wants it.
	var oldData, newData []array
	paired := map[string]bool{}
	for _, name := range names {
		if b, ok := after[name]; ok {
			newData = append(newData, b)
			if a, ok := before[name]; ok && comparableArrays(a, b) {
				oldData, paired[name] = append(oldData, a), true
			}
		}
	}
	var c comparer
	var stopOld, stopNew func()
	c.before, stopOld = readArrays(ctx, oldData)
	defer stopOld()
	c.after, stopNew = readArrays(ctx, newData)
	defer stopNew()

	for _, name := range names {
		change := TensorChange{Change: changeOf(name, before, after, array.describe)}
		var same bool
		var err error
		if paired[name] {
			change.Drift, same, err = c.compare(before[name], after[name])
		} else if change.Kind != Removed {
			change.Drift, err = c.countNonFinite(after[name])
		}
		switch {
		case err != nil:
			return err
		case same:
			d.SameTensors++
		default:
			d.Tensors = append(d.Tensors, change)
		}
	}
	return nil
}

func byName(arrays []array, position int) map[string]array {
	named := make(map[string]array, len(arrays))
	for _, a := range arrays {
		named[a.names[position]] = a
	}
	return named
}

// A comparer takes arrays off two streams.
type comparer struct {
	before, after io.Reader
	x, y          [8 * compareStep]byte
}

// typeOf returns how to decode an array, or how to step through its bytes.
func typeOf(a array) (t numbers.Type, decoded bool) {
	t, decoded = numbers.Types[a.dtype]
	if !decoded {
		t = numbers.Types["U8"]
	}
	return t, decoded
}

func (c *comparer) compare(a, b array) (drift *Drift, same bool, err error) {
	from, _ := typeOf(a)
	to, decoded := typeOf(b)
	drift = new(Drift)
	for left := b.size / int64(to.Size); left > 0; left -= compareStep {
		n := int(min(left, compareStep))
		x, y := c.x[:n*from.Size], c.y[:n*to.Size]
		if _, err := io.ReadFull(c.before, x); err != nil {
			return nil, false, err
		}
		if _, err := io.ReadFull(c.after, y); err != nil {
			return nil, false, err
		}
		if a.dtype == b.dtype && bytes.Equal(x, y) {
			drift.addUnchanged(x, from)
		} else {
			drift.addAll(x, y, from, to, a.dtype == b.dtype)
		}
	}
	same = a.dtype == b.dtype && drift.Changed == 0
	if !decoded {
		return nil, same, nil
	}
	drift.finish()
	return drift, same, nil
}

// countNonFinite counts the NaNs and infinities of an array that has no counterpart.
func (c *comparer) countNonFinite(b array) (*Drift, error) {
	t, decoded := typeOf(b)
	drift := new(Drift)
	for left := b.size; left > 0; left -= int64(len(c.y)) {
		y := c.y[:min(left, int64(len(c.y)))]
		if _, err := io.ReadFull(c.after, y); err != nil {
			return nil, err
		}
		for ; len(y) > 0; y = y[t.Size:] {
			drift.countNew(0, t.Decode(y))
		}
	}
	if !decoded {
		return nil, nil
	}
	return drift, nil
}

package torchfile

import (
	"context"
	"io"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/internal/shards"
)

// A storage is what a persistent ID says of one.
type storage struct {
	key, device string
	dtype       dtype
	elementSize int64
	// first is where it starts in the stored one, which before PyTorch 0.4 may be larger.
	first int64
}

func (s *saved) describeStorage(value any) (described storage, ok bool) {
	persistent, _ := value.(*pickle.Persistent)
	if persistent == nil {
		return described, false
	}
	id, _ := persistent.ID.(pickle.Tuple)
	if len(id) < 5 { // "storage", its class, key, device and length, and perhaps a view
		return described, false
	}
	described.key, described.device = s.String(id[2]), s.String(id[3])
	described.dtype, ok = dtypeOfStorage(id[1])
	described.elementSize = described.dtype.size()
	if view, _ := id[len(id)-1].(pickle.Tuple); len(view) == 3 {
		described.first = pickle.As[int64](s.Reader, view[1])
	}
	return described, ok
}

// A view is a tensor as it lies in its storage.
type view struct {
	infile.View
	storage
	// PyTorch notes these, and leaves the data as it was.
	isConjugated, isNegated bool
}

// tensorCalls gives the fewest arguments of each call that rebuilds a tensor from its storage.
var tensorCalls = map[pickle.Global]int{
	"torch._utils._rebuild_tensor":    4,
	"torch._utils._rebuild_tensor_v2": 6,
	"torch._utils._rebuild_tensor_v3": 7,
}

// unwrapTensor takes off what only says how a tensor was used: as a parameter or a buffer,
// or on a device without storages. It returns any other value as it is.
func unwrapTensor(value any) any {
	for range 3 {
		object, _ := value.(*pickle.Object)
		if object == nil || len(object.Args) == 0 {
			break
		}
		switch strings.TrimPrefix(string(object.Class), "torch._utils.") {
		case "_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor":
			value = object.Args[0]
		case "torch._tensor._rebuild_from_type_v2":
			value = withoutAttributes(object)
		}
	}
	return value
}

// withoutAttributes gives a tensor of a subclass that class's name, by which it is then unknown.
func withoutAttributes(call *pickle.Object) *pickle.Object {
	if len(call.Args) != 4 {
		return call
	}
	function, _ := call.Args[0].(pickle.Global)
	class, _ := call.Args[1].(pickle.Global)
	args, _ := call.Args[2].(pickle.Tuple)
	if class != "torch.Tensor" && class != "torch.nn.parameter.Buffer" {
		return &pickle.Object{Class: class}
	}
	return &pickle.Object{Class: function, Args: args}
}

// viewOf returns nil for a value that is not a dense tensor of a known type.
func (s *saved) viewOf(value any) *view {
	call, _ := unwrapTensor(value).(*pickle.Object)
	if call == nil || tensorCalls[call.Class] == 0 || len(call.Args) < tensorCalls[call.Class] {
		return nil
	}
	v, least := &view{}, tensorCalls[call.Class]
	var isKnown bool
	if v.storage, isKnown = s.describeStorage(call.Args[0]); isKnown && least == 7 {
		v.dtype, isKnown = dtypeNamed(call.Args[6])
	}
	if !isKnown {
		return nil
	}
	if len(call.Args) > least && call.Args[least] != nil {
		flags := fieldsOf(s.Reader, call.Args[least])
		v.isConjugated, v.isNegated = flags["conj"] == true, flags["neg"] == true
	}
	if (v.isConjugated || v.isNegated) && !strings.ContainsAny(v.dtype.stored, "FC") {
		return nil
	}
	v.Box, v.Strides = shards.Whole(s.Shape(call.Args[2])), s.Shape(call.Args[3])
	if v.File, isKnown = s.storages[v.key]; !isKnown {
		s.Failf("the data of its storage %.40q is missing", v.key)
	}
	first := v.first + pickle.As[int64](s.Reader, call.Args[1])
	v.Start = first * v.dtype.size()
	if !v.fits(first, v.File.Size/v.dtype.size()) {
		s.Failf("a tensor of shape %v and strides %v lies outside its storage of %d bytes", v.Shape, v.Strides, v.File.Size)
	}
	return v
}

// fits reports whether a view that starts at first stays within so many elements.
func (v *view) fits(first, elements int64) bool {
	isNegative := func(n int64) bool { return n < 0 }
	if len(v.Strides) != len(v.Shape) || first < 0 || slices.ContainsFunc(slices.Concat(v.Shape, v.Strides), isNegative) {
		return false
	}
	if slices.Contains(v.Shape, 0) {
		return true
	}
	left := elements - 1 - first
	for axis, count := range v.Shape {
		if count > 1 && v.Strides[axis] > left/(count-1) {
			return false
		}
		left -= (count - 1) * v.Strides[axis]
	}
	return left >= 0
}

// writerOf returns what writes a mosaic whose views all have the type and signs of v.
func (v *view) writerOf(m *infile.Mosaic) func(context.Context, io.Writer) error {
	if !v.isConjugated && !v.isNegated {
		return m.Copy
	}
	flips := make([]byte, m.ElementSize)
	if v.isNegated {
		flips[len(flips)-1] = signBit
	}
	if strings.HasPrefix(v.dtype.name, "complex") {
		flips[len(flips)/2-1] = flips[len(flips)-1]
		if v.isConjugated {
			flips[len(flips)-1] ^= signBit
		}
	}
	return func(ctx context.Context, w io.Writer) error { return m.Copy(ctx, signFlipper{w, flips}) }
}

const signBit = 0x80

// A signFlipper flips the same bits of each element. It changes the data that it is given.
type signFlipper struct {
	io.Writer
	flips []byte
}

func (f signFlipper) Write(data []byte) (int, error) {
	for i := range data {
		data[i] ^= f.flips[i%len(f.flips)]
	}
	return f.Writer.Write(data)
}

package checkpoint

import (
	"bytes"
	"context"
	"encoding"
	"encoding/json"
	"reflect"

	"github.com/ckpt/ckpt/checkpoint/internal/receipt"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// JSON makes a part of the value that v points to. A load replaces the whole value.
//
// Each rank saves its own and gets its own back. A rank that saved none gets the
// lowest rank's.
func JSON[T any](v *T) Snapshotter {
	return value{"json", "value.json",
		func() ([]byte, error) { return json.MarshalIndent(v, "", "  ") },
		func(data []byte) (func(), error) {
			var staged T
			return func() { *v = staged }, json.Unmarshal(data, &staged)
		}}
}

// A BinaryValue is a pointer to a value that encodes itself, such as a *rand.PCG.
type BinaryValue interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

// Binary makes a part of v, which must be a pointer. A load unmarshals into a new
// zero value and then assigns that to *v. Ranks are treated as by [JSON].
func Binary(v BinaryValue) Snapshotter {
	return value{"binary", "value.bin", v.MarshalBinary,
		func(data []byte) (func(), error) {
			live := reflect.ValueOf(v).Elem()
			staged := reflect.New(live.Type())
			return func() { live.Set(staged.Elem()) }, staged.Interface().(BinaryValue).UnmarshalBinary(data)
		}}
}

// A value is a part that is one small file.
type value struct {
	kind, file string
	encode     func() ([]byte, error)
	decode     func([]byte) (apply func(), err error)
}

func (v value) Capture(context.Context, CaptureRequest) (*Snapshot, error) {
	encoded, err := v.encode()
	if err != nil {
		return nil, err
	}
	// A marshaler may return live memory.
	return &Snapshot{Kind: v.kind, Files: []File{File(receipt.FileOf(v.file, bytes.Clone(encoded)))}}, nil
}

func (v value) Restore(ctx context.Context, src *Source) (*Staged, error) {
	share := src.shareOf(src.Rank)
	if share == nil {
		share = src.Shares[0]
	}
	if share.Kind != v.kind || len(share.Files) != 1 {
		return nil, incompatible.Errorf("it holds %q, not %q", share.Kind, v.kind)
	}
	data, err := share.Files[0].ReadAll(ctx)
	if err != nil {
		return nil, err
	}
	apply, err := v.decode(data)
	if err != nil {
		return nil, incompatible.Errorf("%v", err)
	}
	return &Staged{Apply: apply}, nil
}

package tensor_test

import (
	"context"
	"encoding/json"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// listedShards saves eight bytes of 7 under any list of shards.
type listedShards struct {
	checkpoint.Snapshotter
	list string
}

func (s listedShards) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	write := func(_ context.Context, w io.Writer) error {
		_, err := w.Write([]byte{7, 7, 7, 7, 7, 7, 7, 7})
		return err
	}
	return &checkpoint.Snapshot{Kind: tensor.Kind, Meta: json.RawMessage(s.list), Files: []checkpoint.File{{Name: "f", Write: write}}}, nil
}

// A load fills the whole tensor from the file, or fails and leaves it alone.
func FuzzListOfShards(f *testing.F) {
	f.Add(`{"shards":[{"name":"w","dtype":"U8","shape":[2,2],"whole":[2,2],"offset":[0,0],"file":"f","position":4}]}`)
	f.Add(`{"summary":{"layout":"0","boxes":[{"offset":[0,0],"shape":[2,2]}]}}`)
	f.Fuzz(func(t *testing.T, list string) {
		disk := memfs.NewDisk()
		saver, err := checkpoint.Open(t.Context(), disk, checkpoint.Options{})
		require.NoError(t, err)
		defer saver.Close()
		_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: listedShards{list: list}})
		if err != nil {
			return
		}
		scope := &tensor.Scope{AllowExtra: true}
		require.NoError(t, scope.Add("w", tensor.New(tensor.U8, 2, 2)))
		want := []byte{7, 7, 7, 7}
		if err := load(t, disk, scope); err != nil {
			want = make([]byte, 4)
		}
		require.Equal(t, want, scope.Get("w").Bytes())
	})
}

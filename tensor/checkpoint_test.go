package tensor_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func noise(seed byte, dtype tensor.DType, shape ...int64) *tensor.Tensor {
	t := tensor.New(dtype, shape...)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(t.Bytes())
	for i := range t.Bytes() {
		t.Bytes()[i] = t.Bytes()[i]&^0x40 | 1 // so that no type has a value that is not finite
	}
	return t
}

// assorted has every dtype, and sizes on both sides of every alignment.
func assorted(t *testing.T, seed byte) *tensor.Scope {
	scope := new(tensor.Scope)
	for _, dtype := range []tensor.DType{
		tensor.Bool, tensor.U8, tensor.U16, tensor.U32, tensor.U64, tensor.I8, tensor.I16, tensor.I32, tensor.I64,
		tensor.F4, tensor.F6E2M3, tensor.F6E3M2, tensor.F8E4M3, tensor.F8E4M3FNUZ, tensor.F8E5M2, tensor.F8E5M2FNUZ, tensor.F8E8M0,
		tensor.F16, tensor.BF16, tensor.F32, tensor.F64, tensor.C64,
	} {
		require.NoError(t, scope.Add(string(dtype), noise(seed, dtype, 3, 4)))
	}
	require.NoError(t, errors.Join(
		scope.Add("scalar", noise(seed, tensor.F64)),
		scope.Add("empty", noise(seed, tensor.F32, 0, 3)),
		scope.Add("odd \"name\"\n", noise(seed, tensor.U8, 3<<20+1)),
		scope.Add("aligned", noise(seed, tensor.F32, 1024, 1024)),
		scope.AddTemporary("activation", tensor.F32, 5)))
	return scope
}

func digests(scope *tensor.Scope) map[string]string {
	sums := map[string]string{}
	for _, name := range scope.Alive() {
		sums[name] = fmt.Sprintf("%x", sha256.Sum256(scope.Get(name).Bytes()))
	}
	return sums
}

func model(scope *tensor.Scope) checkpoint.Part { return checkpoint.Part{Name: "model", State: scope} }

func save(t *testing.T, fsys fs.FS, state checkpoint.Snapshotter) {
	saver, err := checkpoint.Open(t.Context(), fsys, checkpoint.Options{})
	require.NoError(t, err)
	_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: state})
	require.NoError(t, err)
}

func load(t *testing.T, fsys fs.FS, scope *tensor.Scope) error {
	_, err := checkpoint.Store{FS: fsys}.Load(t.Context(), checkpoint.Newest, model(scope))
	return err
}

func catalog(t *testing.T, fsys fs.FS) []*tensor.Stored {
	c, err := checkpoint.Store{FS: fsys}.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	stored, err := tensor.Catalog(t.Context(), c.Source("model"))
	require.NoError(t, err)
	return stored
}

func TestCheckpointHoldsExactlyThePersistables(t *testing.T) {
	disk, saved := fs.Local(t.TempDir()), assorted(t, 1)
	require.NoError(t, saved.Add("big", noise(1, tensor.F32, 9, 1<<20))) // more than a file's worth
	want := digests(saved)
	require.NoError(t, saved.Run([]tensor.Op{{Uses: []string{"activation"}, Run: func([]*tensor.Tensor) error { return nil }}}, "activation"))
	save(t, disk, saved)

	stored := catalog(t, disk)
	require.Len(t, stored, len(want))
	var all, wantAll bytes.Buffer
	require.NoError(t, tensor.Concat(t.Context(), &all, stored...))
	for _, s := range stored {
		wantAll.Write(saved.Get(s.Name).Bytes())
	}
	require.True(t, bytes.Equal(wantAll.Bytes(), all.Bytes()))

	for _, inPlace := range []bool{false, true} {
		loaded := assorted(t, 2)
		loaded.InPlace = inPlace
		require.NoError(t, loaded.Add("big", tensor.New(tensor.F32, 9, 1<<20)))
		require.NoError(t, load(t, disk, loaded))
		require.Equal(t, want, digests(loaded))
	}
}

func TestFailedLoadChangesNothing(t *testing.T) {
	disk := memfs.NewDisk()
	var saved tensor.Scope
	require.NoError(t, errors.Join(saved.Add("a", noise(1, tensor.F32, 1<<19)), saved.Add("b", noise(1, tensor.F32, 2, 3))))
	save(t, disk, &saved)
	attempt := func(inPlace bool, name string, other *tensor.Tensor) error {
		live := &tensor.Scope{InPlace: inPlace}
		require.NoError(t, live.Add("a", noise(2, tensor.F32, 1<<19)))
		if other != nil {
			require.NoError(t, live.Add(name, other))
		}
		before := digests(live)
		err := load(t, disk, live)
		require.Equal(t, before, digests(live))
		return err
	}
	for _, inPlace := range []bool{false, true} {
		require.ErrorIs(t, attempt(inPlace, "b", tensor.New(tensor.F32, 3, 2)), checkpoint.ErrIncompatible)
		require.ErrorContains(t, attempt(inPlace, "b", tensor.New(tensor.I32, 2, 3)), "stored as F32 [2 3]")
		require.ErrorContains(t, attempt(inPlace, "c", tensor.New(tensor.F32, 2, 3)), `no tensor "c"`)
		require.ErrorContains(t, attempt(inPlace, "", nil), "AllowExtra")
	}
	require.NoError(t, load(t, disk, &tensor.Scope{AllowExtra: true}))

	const name = "ckpt-00000001/model/tensors.safetensors"
	data, err := fs.ReadFile(t.Context(), disk, name)
	require.NoError(t, err)
	data[len(data)-1]++
	require.NoError(t, errors.Join(disk.Remove(t.Context(), name), fs.WriteFile(t.Context(), disk, name, data)))
	require.ErrorIs(t, attempt(false, "b", tensor.New(tensor.F32, 2, 3)), checkpoint.ErrCorrupt)
}

func TestAsyncSaveIsFrozenAndReusesItsBuffer(t *testing.T) {
	disk, release := memfs.NewDisk(), make(chan struct{})
	saver, err := checkpoint.Open(t.Context(), fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
		if call.Phase == fstest.Before && call.Op == "Create" && strings.HasSuffix(call.Name, ".safetensors") {
			<-release
		}
		return nil
	}), checkpoint.Options{})
	require.NoError(t, err)
	scope := assorted(t, 1)
	want := digests(scope)
	_, err = saver.SaveCheckpointAsync(t.Context(), trainstatus.Status{}, model(scope))
	require.NoError(t, err)
	for _, name := range scope.Alive() {
		clear(scope.Get(name).Bytes())
	}
	close(release)
	require.NoError(t, errors.Join(saver.Close(), load(t, disk, scope)))
	require.Equal(t, want, digests(scope))

	addresses := map[*byte]bool{}
	for range 3 {
		snapshot, err := scope.Capture(t.Context(), checkpoint.CaptureRequest{Async: true})
		require.NoError(t, err)
		var last []byte
		require.NoError(t, snapshot.Files[0].Write(t.Context(), writerFunc(func(p []byte) { last = p })))
		addresses[&last[0]] = true
		snapshot.Release()
	}
	require.Len(t, addresses, 1)
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

type meteredFS struct {
	fs.FS
	bytes *atomic.Int64
}

func (m meteredFS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	if strings.Contains(name, "shards") {
		m.bytes.Add(length)
	}
	return m.FS.Open(ctx, name, offset, length)
}

const rows, columns = 6000, 1001

// shardedScope cuts whole along an axis, beside eight tensors that all ranks share.
func shardedScope(whole []float32, axis, rank, worldSize int, seed byte) (*tensor.Scope, error) {
	shape, offset := []int64{rows, columns}, []int64{0, 0}
	offset[axis] = shape[axis] * int64(rank) / int64(worldSize)
	shape[axis] = shape[axis]*int64(rank+1)/int64(worldSize) - offset[axis]
	var values []float32
	for row := range shape[0] {
		values = append(values, whole[(offset[0]+row)*columns+offset[1]:][:shape[1]]...)
	}
	scope := new(tensor.Scope)
	err := scope.AddShard("table", tensor.Of(values, shape...), tensor.Shard{Whole: []int64{rows, columns}, Offset: offset})
	for i := range byte(8) {
		err = errors.Join(err, scope.Add(fmt.Sprint("shared", i), noise(seed+i, tensor.U8, 1000)))
	}
	return scope, err
}

func TestResharding(t *testing.T) {
	whole, blank := tensor.Values[float32](noise(1, tensor.F32, rows, columns)), make([]float32, rows*columns)
	const wholeBytes = rows * columns * 4
	bucket := memfs.NewBucket()
	for launch, job := range []struct{ worldSize, axis int }{{4, 0}, {3, 0}, {8, 0}, {2, 1}, {1, 0}} {
		errs, read := make([]error, job.worldSize), make([]atomic.Int64, job.worldSize)
		var ranks sync.WaitGroup
		for rank := range job.worldSize {
			ranks.Go(func() {
				errs[rank] = func() error {
					options := checkpoint.Options{Keep: checkpoint.Policy{Last: 1}, Ranks: checkpoint.Ranks{Rank: rank, WorldSize: job.worldSize, Launch: fmt.Sprint(launch)}}
					saver, openErr := checkpoint.Open(t.Context(), meteredFS{bucket, &read[rank]}, options)
					want, wantErr := shardedScope(whole, job.axis, rank, job.worldSize, 1)
					got, gotErr := shardedScope(blank, job.axis, rank, job.worldSize, 100)
					err := errors.Join(openErr, wantErr, gotErr)
					if err == nil && launch > 0 {
						if _, err = saver.LoadCheckpoint(t.Context(), model(got)); err == nil && fmt.Sprint(digests(got)) != fmt.Sprint(digests(want)) {
							t.Errorf("rank %d of %d loaded other bytes", rank, job.worldSize)
						}
					}
					if err == nil {
						_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, model(want))
					}
					return err
				}()
			})
		}
		ranks.Wait()
		require.NoError(t, errors.Join(errs...))
		for rank := range read {
			if job.axis == 0 { // its own bytes, rounded out to chunks
				require.Less(t, read[rank].Load(), int64(wholeBytes/job.worldSize+2<<20+1<<14))
			}
		}

		c, err := checkpoint.Store{FS: bucket}.Inspect(t.Context(), checkpoint.Newest)
		require.NoError(t, err)
		require.Less(t, c.Info.Bytes, int64(wholeBytes+8000+job.worldSize*4400+800), "shared tensors are written once")
		for _, share := range c.Source("model").Shares {
			require.Len(t, share.Files, 2, "every rank writes some of them")
		}
	}
}

func TestRanksWithDifferentSharedTensorsCannotCommit(t *testing.T) {
	disk := memfs.NewDisk()
	errs := make([]error, 2)
	var ranks sync.WaitGroup
	for rank := range errs {
		ranks.Go(func() {
			var scope tensor.Scope
			saver, err := checkpoint.Open(t.Context(), disk, checkpoint.Options{Ranks: checkpoint.Ranks{Rank: rank, WorldSize: 2, Launch: "id"}})
			if errs[rank] = errors.Join(err, scope.Add(fmt.Sprint("stage", rank), tensor.New(tensor.F32, 1))); errs[rank] == nil {
				_, errs[rank] = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, model(&scope))
			}
		})
	}
	ranks.Wait()
	for _, err := range errs {
		require.ErrorContains(t, err, "save what differs as shards")
	}
}

func TestPythonReadsWhatWeWriteAndWeWhatItWrites(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	root, theirs := t.TempDir(), t.TempDir()
	scope := assorted(t, 1)
	save(t, fs.Local(root), scope)
	const script = `
import hashlib, json, sys, numpy, safetensors, safetensors.numpy
tensors = safetensors.deserialize(open(sys.argv[1], "rb").read())
print(json.dumps({name: hashlib.sha256(bytes(t["data"])).hexdigest() for name, t in tensors}))
safetensors.numpy.save_file({"x": numpy.arange(6, dtype="int16").reshape(2, 3)}, sys.argv[2], {"by": "numpy"})`
	cmd := exec.Command(python, "-c", script, filepath.Join(root, "ckpt-00000001/model/tensors.safetensors"), filepath.Join(theirs, "x.safetensors"))
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	require.NoError(t, err)
	var got map[string]string
	require.NoError(t, json.Unmarshal(out, &got))
	require.Equal(t, digests(scope), got)

	save(t, fs.Local(root), checkpoint.Dir{Path: theirs})
	values, loaded := make([]int16, 6), new(tensor.Scope)
	require.NoError(t, errors.Join(loaded.Add("x", tensor.Of(values, 2, 3)), load(t, fs.Local(root), loaded)))
	require.Equal(t, []int16{0, 1, 2, 3, 4, 5}, values)
}

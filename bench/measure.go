//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A sample maps a metric, named as peers.py names it, to its value.
type sample map[string]float64

const (
	save       = "save_s"
	cold       = "load_cold_s"
	warm       = "load_warm_s"
	stall      = "stall_s"
	saveMemory = "save_extra_mib"
	loadMemory = "load_extra_mib"
	growth     = "growth_mib"
	loopSpeed  = "loop_speed_kept"
)

// A workload is the state that peers.py builds from the same flags.
type workload struct{ mib, tiny int64 }

func (w workload) shapes() map[string][]int64 {
	shapes := map[string][]int64{}
	for i := range w.tiny {
		shapes[fmt.Sprint("t", i)] = []int64{256}
	}
	if w.tiny > 0 {
		return shapes
	}
	d := int64(32 * math.Sqrt(float64(w.mib)))
	for block := range 16 {
		for name, shape := range map[string][]int64{
			"q": {d, d}, "k": {d, d}, "v": {d, d}, "o": {d, d}, "up": {4 * d, d}, "down": {d, 4 * d},
			"ln1_w": {d}, "ln1_b": {d}, "ln2_w": {d}, "ln2_b": {d}, "down_b": {d}, "up_b": {4 * d},
		} {
			shapes[fmt.Sprintf("h%d_%s", block, name)] = shape
		}
	}
	shapes["embed"] = []int64{(w.mib<<18 - 16*(12*d*d+9*d)) / d, d}
	return shapes
}

type model struct {
	scope   tensor.Scope
	tensors [][]byte
	sum     uint64
}

func newModel(w workload) (m *model, err error) {
	m = new(model)
	rng := rand.NewChaCha8([32]byte{})
	for name, shape := range w.shapes() {
		t := tensor.New(tensor.F32, shape...)
		_, _ = rng.Read(t.Bytes()) // never fails
		for data, i := t.Bytes(), 3; i < len(data); i += 4 {
			data[i] &^= 0x40 // so that every value is finite
		}
		m.tensors, err = append(m.tensors, t.Bytes()), errors.Join(err, m.scope.Add(name, t))
	}
	m.sum = m.checksum()
	return m, err
}

func (m *model) checksum() (sum uint64) {
	for _, data := range m.tensors {
		sum = xxh3.HashSeed(data, sum)
	}
	return sum
}

func (m *model) part() checkpoint.Part { return checkpoint.Part{Name: "model", State: &m.scope} }

// A stopwatch keeps the first error, and skips all work after it.
type stopwatch struct{ err error }

func (s *stopwatch) do(work func() error) {
	if s.err == nil {
		s.err = work()
	}
}

func (s *stopwatch) time(work func() error) (seconds float64) {
	runtime.GC()
	began := time.Now()
	s.do(work)
	return time.Since(began).Seconds()
}

// extraMiB returns by how much work raises the resident memory at its peak.
func (s *stopwatch) extraMiB(work func() error) float64 {
	peak := func() (kib float64) {
		s.do(func() error {
			status, err := os.ReadFile("/proc/self/status")
			_, line, _ := strings.Cut(string(status), "VmHWM:")
			_, scanErr := fmt.Sscan(line, &kib)
			return errors.Join(err, scanErr)
		})
		return kib
	}
	runtime.GC()
	debug.FreeOSMemory()
	s.do(func() error { return os.WriteFile("/proc/self/clear_refs", []byte("5"), 0) })
	before := peak()
	s.do(work)
	return (peak() - before) / 1024
}

func eachFile(root string, visit func(*os.File) error) error {
	return filepath.WalkDir(root, func(name string, entry iofs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		return errors.Join(visit(file), file.Close())
	})
}

func evict(file *os.File) error { return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED) }

func preload(file *os.File) error {
	_, err := io.Copy(io.Discard, file)
	return err
}

// measure times a save and both kinds of load in a new folder under dir. What needs
// a second copy of the state is left out unless roomy is set.
func (m *model) measure(ctx context.Context, dir string, roomy bool) (inPlace, staged sample, err error) {
	root, err := os.MkdirTemp(dir, "race")
	if err != nil {
		return nil, nil, err
	}
	defer os.RemoveAll(root)
	saver, err := checkpoint.Open(ctx, fs.Local(root), checkpoint.Options{})
	if err != nil {
		return nil, nil, err
	}
	unix.Sync()

	var s stopwatch
	saveOnce := func() error {
		_, err := saver.SaveCheckpoint(ctx, trainstatus.Status{}, m.part())
		return err
	}
	// A new Scope has no buffer left from an asynchronous save, as after a restart.
	var fresh *tensor.Scope
	load := func() error {
		_, err := checkpoint.Store{FS: fs.Local(root)}.Load(ctx, checkpoint.Newest, checkpoint.Part{Name: "model", State: fresh})
		return err
	}
	checked := func(inPlace bool, prepare func(*os.File) error, meter func(func() error) float64) float64 {
		fresh = &tensor.Scope{InPlace: inPlace}
		for _, name := range m.scope.Alive() {
			clear(m.scope.Get(name).Bytes())
			s.do(func() error { return fresh.Add(name, m.scope.Get(name)) })
		}
		s.do(func() error { return eachFile(root, prepare) })
		value := meter(load)
		if s.err == nil && m.checksum() != m.sum {
			s.err = errors.New("the loaded state differs from the saved one")
		}
		return value
	}

	inPlace = sample{save: s.time(saveOnce)}
	inPlace[cold] = checked(true, evict, s.time)
	inPlace[loadMemory] = checked(true, evict, s.extraMiB)
	if roomy {
		staged = sample{cold: checked(false, evict, s.time), loadMemory: checked(false, evict, s.extraMiB), warm: checked(false, preload, s.time)}
		inPlace[warm] = checked(true, preload, s.time)
		for range 2 { // the first maps the buffer, as the peers' warm-up does
			inPlace[stall] = s.time(func() error {
				_, err := saver.SaveCheckpointAsync(ctx, trainstatus.Status{}, m.part())
				return err
			})
			s.do(func() error { return saver.Flush(ctx) })
		}
	}
	inPlace[saveMemory] = s.extraMiB(saveOnce)
	return inPlace, staged, errors.Join(s.err, saver.Close())
}

package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/trainstatus"
)

// A counter is state that uses every feature of the format: its value is written as
// a delta when allowed, beside a file that never changes and an empty one.
type counter struct{ value, captured int64 }

const frozenText = "a tokenizer, say, that is the same in every checkpoint; the same in every checkpoint"

func textFile(name, text string) checkpoint.File {
	return checkpoint.File{Name: name, SizeHint: int64(len(text)), Write: func(_ context.Context, w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	}}
}

func (c *counter) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	amount := c.value
	if req.Delta {
		amount -= c.captured
	}
	c.captured = c.value
	files := []checkpoint.File{textFile("amount", fmt.Sprint(amount)), textFile("sub/frozen", frozenText), textFile("empty", "")}
	return &checkpoint.Snapshot{Kind: "counter", Delta: req.Delta, Files: files}, nil
}

func (c *counter) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	var total int64
	for share := src.Shares[src.Rank%len(src.Shares)]; share != nil; share = share.Base {
		var texts []string
		for _, file := range share.Files {
			data, err := file.ReadAll(ctx)
			if err != nil {
				return nil, err
			}
			texts = append(texts, string(data))
		}
		amount, err := strconv.ParseInt(texts[0], 10, 64)
		if err != nil || texts[1] != frozenText {
			return nil, fmt.Errorf("wrong bytes passed the checksums: %q", texts)
		}
		total += amount
	}
	return &checkpoint.Staged{Apply: func() { c.value = total }}, nil
}

func (c *counter) part() checkpoint.Part { return checkpoint.Part{Name: "counter", State: c} }

// A trainer's state always equals its step.
type trainer struct {
	*checkpoint.Saver
	counter
}

func openTrainer(ctx context.Context, fsys fs.FS, options checkpoint.Options) (*trainer, error) {
	saver, err := checkpoint.Open(ctx, fsys, options)
	return &trainer{Saver: saver}, err
}

func mustOpen(t testing.TB, fsys fs.FS, options checkpoint.Options) *trainer {
	t.Helper()
	tr, err := openTrainer(t.Context(), fsys, options)
	require.NoError(t, err)
	return tr
}

func (tr *trainer) save(ctx context.Context, step int64) (checkpoint.Info, error) {
	tr.value = step
	return tr.SaveCheckpoint(ctx, trainstatus.Status{Step: step}, tr.part())
}

func (tr *trainer) mustSave(t testing.TB, steps ...int64) (info checkpoint.Info) {
	t.Helper()
	for _, step := range steps {
		var err error
		info, err = tr.save(t.Context(), step)
		require.NoError(t, err)
	}
	return info
}

// load checks that the state and the status belong together.
func load(ctx context.Context, fsys fs.FS, number int64) (checkpoint.Info, error) {
	var c counter
	info, err := checkpoint.Store{FS: fsys}.Load(ctx, number, c.part())
	if err == nil && c.value != info.Status.Step {
		err = fmt.Errorf("checkpoint %d has step %d but state %d", info.Number, info.Status.Step, c.value)
	}
	return info, err
}

// loadStep also insists that nothing looked like damage.
func loadStep(t testing.TB, fsys fs.FS) int64 {
	t.Helper()
	info, err := load(t.Context(), fsys, checkpoint.Newest)
	require.NoError(t, err)
	require.Empty(t, info.Skipped)
	return info.Status.Step
}

// loadableSteps loads every listed checkpoint.
func loadableSteps(t testing.TB, fsys fs.FS) (steps []int64) {
	t.Helper()
	infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
	require.NoError(t, err)
	for _, info := range infos {
		_, err := load(t.Context(), fsys, info.Number)
		require.NoError(t, err)
		steps = append(steps, info.Status.Step)
	}
	return steps
}

func isWitness(name string) bool { return strings.HasPrefix(path.Base(name), ".committed.") }

// allFiles leaves out the witnesses, which only object stores have.
func allFiles(t testing.TB, fsys fs.FS, dir string) []string {
	t.Helper()
	return slices.DeleteFunc(allFilesWithWitnesses(t, fsys, dir), isWitness)
}

func allFilesWithWitnesses(t testing.TB, fsys fs.FS, dir string) (names []string) {
	t.Helper()
	require.NoError(t, fs.Walk(t.Context(), fsys, dir, func(name string, entry fs.Entry) error {
		if !entry.IsDir {
			names = append(names, name)
		}
		return nil
	}))
	return names
}

// rewrite replaces a file's contents, or removes the file if change returns nil.
func rewrite(t testing.TB, fsys fs.FS, name string, change func([]byte) []byte) (undo func()) {
	t.Helper()
	original, err := fs.ReadFile(t.Context(), fsys, name)
	require.NoError(t, err)
	put := func(data []byte) {
		require.NoError(t, fsys.Remove(t.Context(), name))
		if data != nil {
			require.NoError(t, fs.WriteFile(t.Context(), fsys, name, data))
		}
	}
	put(change(append([]byte{}, original...)))
	return func() { put(append([]byte{}, original...)) }
}

func flip(data []byte) []byte {
	data[len(data)/2] ^= 1
	return data
}

func keepLast(n int) checkpoint.Options { return checkpoint.Options{Keep: checkpoint.Policy{Last: n}} }

func inMemory(t *testing.T, test func(t *testing.T, newFS func() fs.FS)) {
	t.Run("disk", func(t *testing.T) { test(t, func() fs.FS { return memfs.NewDisk() }) })
	t.Run("bucket", func(t *testing.T) { test(t, func() fs.FS { return memfs.NewBucket() }) })
}

func openRoot(t testing.TB, root string) fs.FS {
	fsys, closeFS, err := fsurl.Open(t.Context(), root)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, closeFS()) })
	return fsys
}

// everywhere runs test on both memory stores, local disk, HDFS and S3.
func everywhere(t *testing.T, test func(t *testing.T, fsys fs.FS)) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) { test(t, newFS()) })
	testenv.Roots(t, func(t *testing.T, root string) { test(t, openRoot(t, root)) })
}

// A gate holds the calls that match until it is opened.
type gate struct{ reached, opened chan struct{} }

func holdAt(fsys fs.FS, match func(fstest.Call) bool) (fs.FS, gate) {
	g := gate{make(chan struct{}), make(chan struct{})}
	reach := sync.OnceFunc(func() { close(g.reached) })
	return fstest.Intercept(fsys, func(ctx context.Context, call fstest.Call) error {
		if match(call) {
			reach()
			select {
			case <-g.opened:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	}), g
}

func failWhen(fsys fs.FS, err error, match func(fstest.Call) bool) fs.FS {
	return fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
		if match(call) {
			return err
		}
		return nil
	})
}

func inBackground[T any](work func() (T, error)) (wait func() (T, error)) {
	var value T
	var err error
	var done sync.WaitGroup
	done.Go(func() { value, err = work() })
	return func() (T, error) {
		done.Wait()
		return value, err
	}
}

// withCountdown counts each phase of each storage call off callsLeft, and runs
// interrupt when that reaches zero.
func withCountdown(fsys fs.FS, callsLeft *atomic.Int64, interrupt func()) fs.FS {
	return fstest.Intercept(fsys, func(context.Context, fstest.Call) error {
		if callsLeft.Add(-1) == 0 {
			interrupt()
		}
		return nil
	})
}

// pauseSave opens a writer and holds its save of step 99 at the first call that matches.
func pauseSave(t *testing.T, fsys fs.FS, match func(fstest.Call) bool) (finish func() error) {
	slow, gate := holdAt(fsys, match)
	tr := mustOpen(t, slow, checkpoint.Options{})
	wait := inBackground(func() (checkpoint.Info, error) { return tr.save(t.Context(), 99) })
	<-gate.reached
	return func() error {
		close(gate.opened)
		_, err := wait()
		return err
	}
}

// inBubbles is inMemory with a fake clock.
func inBubbles(t *testing.T, test func(t *testing.T, fsys fs.FS)) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		synctest.Test(t, func(t *testing.T) { test(t, newFS()) })
	})
}

// withAndWithoutCache runs test in bubbles, with options that have a CacheDir or none.
func withAndWithoutCache(t *testing.T, test func(t *testing.T, fsys fs.FS, options checkpoint.Options)) {
	t.Run("direct", func(t *testing.T) {
		inBubbles(t, func(t *testing.T, fsys fs.FS) { test(t, fsys, checkpoint.Options{}) })
	})
	t.Run("cached", func(t *testing.T) {
		inBubbles(t, func(t *testing.T, fsys fs.FS) { test(t, fsys, checkpoint.Options{CacheDir: t.TempDir()}) })
	})
}

// startRanks opens a rank on each view of a root. They are killed when the test ends.
func startRanks(t *testing.T, options checkpoint.Options, views ...fs.FS) job {
	t.Helper()
	j := launchOn(t, uuid.NewString(), options, views)
	t.Cleanup(j.kill)
	return j
}

func startAlone(t *testing.T, fsys fs.FS, options checkpoint.Options) *trainer {
	t.Helper()
	return startRanks(t, options, fsys)[0]
}

// kill leaves the saves that are not uploaded in the cache.
func (j job) kill() {
	for _, tr := range j {
		tr.Abort()
	}
	eachRank(len(j), func(rank int) error { return j[rank].Close() })
}

func (j job) flush(ctx context.Context) error {
	return errors.Join(eachRank(len(j), func(rank int) error { return j[rank].Flush(ctx) })...)
}

// mustStore saves each step, and waits until the store has it.
func (j job) mustStore(t *testing.T, steps ...int64) {
	t.Helper()
	for _, step := range steps {
		j.mustSave(t, step)
		require.NoError(t, j.flush(t.Context()))
	}
}

var errUnplugged = fs.Transient(errors.New("connection refused"))

// pluggable returns a view of fsys whose calls all fail while unplugged is set.
func pluggable(fsys fs.FS) (view fs.FS, unplugged *atomic.Bool) {
	unplugged = new(atomic.Bool)
	return failWhen(fsys, errUnplugged, func(fstest.Call) bool { return unplugged.Load() }), unplugged
}

// A logbook keeps what is logged.
type logbook struct {
	mu   sync.Mutex
	text []byte
}

func (l *logbook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	return len(p), nil
}

func (l *logbook) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// take returns what was logged since the last call.
func (l *logbook) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	text := string(l.text)
	l.text = nil
	return text
}

func timeTaken(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func mustPrune(t *testing.T, fsys fs.FS, policy checkpoint.Policy) {
	t.Helper()
	_, err := checkpoint.Store{FS: fsys}.Prune(t.Context(), policy, checkpoint.PruneOptions{})
	require.NoError(t, err)
}

// racePruneAtEveryCall fills a new root, and runs rival in the middle of a prune of it:
// once for each of the prune's storage calls. The check runs when the prune has ended.
func racePruneAtEveryCall(t *testing.T, newFS func() fs.FS, policy checkpoint.Policy, fill func(fs.FS), rival func(fs.FS) (check func())) {
	for n := int64(1); ; n++ {
		fsys := newFS()
		fill(fsys)
		var callsLeft atomic.Int64
		var check func()
		callsLeft.Store(n)
		mustPrune(t, withCountdown(fsys, &callsLeft, func() { check = rival(fsys) }), policy)
		if check == nil {
			return
		}
		check()
	}
}

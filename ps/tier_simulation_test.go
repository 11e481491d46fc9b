package ps_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/tiered"
	"github.com/ckpt/ckpt/trainstatus"
)

var simulationSeeds = flag.Uint64("simulation-seeds", 12, "how many random jobs to run on failing disks and stores")

var errBroken = errors.New("broken")

// A fault fails every operation after a number of them, until it is healed.
type fault struct {
	err  atomic.Pointer[error]
	left atomic.Int64
}

func (f *fault) arm(after int, err error) {
	f.left.Store(int64(after))
	f.err.Store(&err)
}

func (f *fault) heal() { f.err.Store(nil) }

func (f *fault) next() error {
	if err := f.err.Load(); err != nil && f.left.Add(-1) < 0 {
		return *err
	}
	return nil
}

func (f *fault) around(fsys fs.FS) fs.FS {
	return fstest.Intercept(fsys, func(context.Context, fstest.Call) error { return f.next() })
}

// A fakeDisk is a ps.Disk in memory. It counts the copies and snapshots that are open.
type fakeDisk struct {
	reads, writes fault
	open          atomic.Int64
}

func (d *fakeDisk) Open(int64) (tiered.Cold, error) {
	if err := d.writes.next(); err != nil {
		return nil, err
	}
	return d.holding(nil), nil
}

func (d *fakeDisk) holding(values *[64]map[uint64][]byte) *fakeCold {
	d.open.Add(1)
	cold := &fakeCold{disk: d}
	if values != nil {
		cold.values = *values
	}
	return cold
}

// A fakeCold has a map for each shard, which is replaced and never changed.
type fakeCold struct {
	disk   *fakeDisk
	mu     sync.Mutex
	values [64]map[uint64][]byte
}

func (c *fakeCold) current() *[64]map[uint64][]byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return new(c.values)
}

func (c *fakeCold) Snapshot() tiered.Reader { return c.disk.holding(c.current()) }
func (c *fakeCold) Close()                  { c.disk.open.Add(-1) }

func (c *fakeCold) Write(fill func(tiered.Put) error) error {
	written := map[uint64][]byte{}
	err := fill(func(position uint64, value []byte) error {
		written[position] = slices.Clone(value)
		return nil
	})
	if err := errors.Join(err, c.disk.writes.next()); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var isCopied [64]bool
	for position, value := range written {
		shard := position >> 58
		if !isCopied[shard] {
			old := c.values[shard]
			c.values[shard], isCopied[shard] = map[uint64][]byte{}, true
			maps.Copy(c.values[shard], old)
		}
		c.values[shard][position] = value
	}
	return nil
}

func (c *fakeCold) Get(positions []uint64, fn func(int, []byte) error) error {
	values, err := c.current(), c.disk.reads.next()
	for i, position := range positions {
		if value, found := values[position>>58][position]; found && err == nil {
			err = fn(i, value)
		}
	}
	return err
}

func (c *fakeCold) Scan(number int, fn func(uint64, []byte) error) error {
	shard, err := c.current()[number], c.disk.reads.next()
	for _, position := range slices.Sorted(maps.Keys(shard)) {
		if err == nil {
			err = fn(position, shard[position])
		}
	}
	return err
}

// A model has the rows in a plain table, and does admission and steps by itself.
type model struct {
	rows  *ps.SparseTable
	shows map[uint64]float32
	held  []func(*model)
}

// A simulation runs a table on a disk that fails, saves it to a store that fails, and follows
// that store, or one of exports, from a second such disk.
type simulation struct {
	t      *testing.T
	random *rand.Rand
	config ps.SparseConfig
	plain  ps.SparseConfig
	counts map[string]int

	table          *ps.SparseTable
	disk           fakeDisk
	store, exports fs.FS
	outage         fault
	saver          *checkpoint.Saver

	follower       *ps.Follower
	followed       fs.FS
	followerDisk   fakeDisk
	followerOutage fault

	model model
	// history is what made the model, and saved has that for each step that a save was tried at.
	history []func(*model)
	saved   map[int64][]func(*model)
	pulled  map[int64][]float32
	step    int64
	// resumable has the step last acknowledged, and those tried since.
	resumable []int64
}

const simulatedKeys = 400

func TestTablesAndFollowersOnFailingDisks(t *testing.T) {
	counts := map[string]int{}
	for seed := range *simulationSeeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { simulate(t, seed, counts) })
		})
	}
	t.Log(counts)
	for _, event := range []string{"failed change", "failed save", "failed load", "delta", "restart", "rollback", "follower behind"} {
		require.Positive(t, counts[event], event)
	}
}

func simulate(t *testing.T, seed uint64, counts map[string]int) {
	s := &simulation{t: t, random: rand.New(rand.NewPCG(seed, 0)), counts: counts, saved: map[int64][]func(*model){}, pulled: map[int64][]float32{}}
	s.plain = ps.SparseConfig{Dim: 2, DecayRate: 0.7, DeleteThreshold: 0.3, DeleteAfterUnseenDays: new(2)}
	s.config = s.plain
	s.config.Mode, s.config.AdmitAfter, s.config.Disk = []ps.Mode{ps.Async, ps.Sync}[seed%2], []int{4, 0, 7}[seed%3], &s.disk
	s.store, s.resumable = memfs.NewBucket(), []int64{0}
	s.followed = s.store
	if seed%4 >= 2 {
		s.exports = memfs.NewBucket()
		s.followed = s.exports
	}
	defer s.stop()
	s.restart()
	for range 120 {
		switch choice := s.random.IntN(40); {
		case choice < 7:
			s.save()
			s.follow()
		case choice < 10 && s.exports != nil:
			s.export()
			s.follow()
		case choice == 10:
			s.restart()
		case choice == 11:
			s.load()
		case choice == 12:
			s.rollBack()
		case choice < 15:
			s.follow()
		default:
			s.withFaults(s.change)
			s.requireModel()
		}
	}
	s.restart()
	s.stop()
	require.Zero(t, s.disk.open.Load()+s.followerDisk.open.Load(), "copies left on the disks")
}

func (s *simulation) stop() {
	if s.follower != nil {
		s.follower.Close()
	}
	s.kill()
}

func (s *simulation) kill() {
	if s.saver != nil {
		s.saver.Abort()
		_ = s.saver.Close() // its failures have been seen
		s.table.Close()
	}
}

// breakSomething arms at most one fault. Most operations take few calls, and some very many.
func (s *simulation) breakSomething(disk *fakeDisk, outage *fault) (heal func()) {
	after := s.random.IntN([]int{1, 4, 30, 150}[s.random.IntN(4)])
	switch s.random.IntN(7) {
	case 0, 1:
		disk.writes.arm(after, ps.ErrFull)
	case 2:
		disk.reads.arm(after, errBroken)
	case 3:
		outage.arm(after, errBroken)
	}
	return func() {
		disk.writes.heal()
		disk.reads.heal()
		outage.heal()
	}
}

func (s *simulation) withFaults(call func()) {
	defer s.breakSomething(&s.disk, &s.outage)()
	call()
}

// worked accepts only the errors that were injected.
func (s *simulation) worked(what string, err error) bool {
	if err != nil {
		require.True(s.t, errors.Is(err, errBroken) || errors.Is(err, ps.ErrFull), "%s: %v", what, err)
		require.NotErrorIs(s.t, err, checkpoint.ErrCorrupt)
		s.counts["failed "+what]++
	}
	return err == nil
}

func (s *simulation) change() {
	keys := series(s.random.IntN(1+s.random.IntN(120)), func(int) uint64 { return s.random.Uint64N(1 + s.random.Uint64N(simulatedKeys)) })
	layout := s.table.Layout()
	var err error
	var apply func(*model)
	switch choice := s.random.IntN(20); {
	case choice == 0:
		_, err = s.table.TryShrink()
		apply = func(m *model) {
			m.rows.Shrink()
			clear(m.shows)
		}
	case choice == 1:
		err, apply = s.table.TryAge(1), func(m *model) { m.rows.Age(1) }
	case choice == 2:
		values := repeat(len(keys)*layout.PullWidth, s.random.Float32())
		err, apply = s.table.Set(keys, values), func(m *model) { require.NoError(s.t, m.rows.Set(keys, values)) }
	case choice == 3:
		err, apply = s.table.Prefetch(keys), func(*model) {}
	case choice < 9 && s.config.Mode == ps.Sync:
		s.table.Step()
		apply = func(m *model) {
			for _, push := range m.held {
				push(m)
			}
			m.held = nil
		}
	default:
		gradients := gradientsFor(layout, s.random.Int(), keys)
		push := func(m *model) { s.pushToModel(m, keys, gradients) }
		err, apply = s.table.Push(0, keys, gradients), push
		if s.config.Mode == ps.Sync {
			apply = func(m *model) { m.held = append(m.held, push) }
		}
	}
	if s.worked("change", err) {
		apply(&s.model)
		s.history = append(s.history, apply)
	}
}

func (s *simulation) pushToModel(m *model, keys []uint64, gradients []float32) {
	layout := m.rows.Layout()
	rows := make([]float32, len(keys)*layout.RowWidth)
	require.NoError(s.t, m.rows.Peek(keys, rows))
	var admitted []uint64
	var theirs []float32
	for i, key := range keys {
		push := gradients[i*layout.PushWidth:][:layout.PushWidth]
		if slot := rows[i*layout.RowWidth]; slot != slot { // there is no row
			m.shows[key] += push[ps.PushShow]
			if m.shows[key] < float32(s.config.AdmitAfter) {
				continue
			}
		}
		admitted, theirs = append(admitted, key), append(theirs, push...)
	}
	require.NoError(s.t, m.rows.Push(0, admitted, theirs))
}

// requireModel looks at a few keys, so that rows stay cold and changes stay unwritten.
func (s *simulation) requireModel() {
	keys := series(10, func(int) uint64 { return s.random.Uint64N(simulatedKeys) })
	require.Equal(s.t, pull(s.t, s.model.rows, keys...), pull(s.t, s.table, keys...))
	require.Equal(s.t, s.model.rows.Stats().Rows, s.table.Stats().Rows)
}

func (s *simulation) requireAllRows() {
	want, got := scan(s.t, s.model.rows), scan(s.t, s.table)
	if s.exports != nil { // which reset delta scores, as far as the disk lets them
		for _, row := range slices.Concat(want, got) {
			row.Bits[rowrule.DeltaScore] = 0
		}
	}
	requireSameRows(s.t, want, got)
}

// nextStatus records the model as it is, under a new step.
func (s *simulation) nextStatus() trainstatus.Status {
	s.step++
	s.saved[s.step], s.pulled[s.step] = slices.Clone(s.history), pull(s.t, s.model.rows, firstKeys(simulatedKeys)...)
	return trainstatus.Status{Step: s.step}
}

func (s *simulation) save() {
	s.withFaults(func() {
		status := s.nextStatus()
		s.resumable = append(s.resumable, status.Step)
		pending, err := s.saver.SaveCheckpointAsync(ctx, status, partsOf(s.table)...)
		var info checkpoint.Info
		if pending != nil {
			for range s.random.IntN(3) {
				s.change()
			}
			info, err = pending.Wait(ctx)
		}
		if s.worked("save", err) {
			s.resumable = []int64{status.Step}
			s.counts["delta"] += min(openStored(s.t, (&root{fs: s.store}).source(s.t, info.Number)).Deltas, 1)
		}
	})
}

func (s *simulation) export() {
	saver, err := checkpoint.Open(ctx, s.outage.around(s.exports), checkpoint.Options{MaxChain: 5, Keep: checkpoint.Policy{Last: 1}})
	require.NoError(s.t, err)
	defer saver.Close()
	s.withFaults(func() {
		status := s.nextStatus()
		export, err := s.table.Export(ps.DeltaExport)
		if !s.worked("export", err) {
			return
		}
		defer export.Discard()
		for range s.random.IntN(3) {
			s.change()
		}
		if _, err = saver.SaveCheckpoint(ctx, status, partsOf(export)...); s.worked("export", err) {
			export.Commit()
		}
	})
}

func (s *simulation) restart() {
	s.counts["restart"]++
	s.kill()
	s.config.Memory = []int64{2 << 10, 8 << 10, 24 << 10}[s.random.IntN(3)]
	s.table = newSparse(s.t, s.config)
	s.saver = openRoot(s.t, s.outage.around(s.store), checkpoint.Options{Deltas: true, MaxChain: 5, Keep: checkpoint.Policy{Last: 3}}).saver
	s.load()
}

func (s *simulation) load() {
	if _, err := (checkpoint.Store{FS: s.store}).Describe(ctx, checkpoint.Newest); errors.Is(err, checkpoint.ErrNoCheckpoint) {
		s.table.Clear()
		s.resumeFrom(0)
		return
	}
	var info checkpoint.Info
	for isLoaded := false; !isLoaded; {
		s.withFaults(func() {
			var err error
			info, err = s.saver.LoadCheckpoint(ctx, partsOf([]checkpoint.Snapshotter{s.table, s.table.InPlace()}[s.random.IntN(2)])...)
			isLoaded = s.worked("load", err)
		})
	}
	s.resumeFrom(info.Status.Step)
}

func (s *simulation) resumeFrom(step int64) {
	require.Contains(s.t, s.resumable, step)
	s.resumable = []int64{step}
	s.history = append(slices.Clone(s.saved[step]), func(m *model) { m.held = nil })
	s.model = model{rows: newSparse(s.t, s.plain), shows: map[uint64]float32{}}
	for _, apply := range s.history {
		apply(&s.model)
	}
	s.requireAllRows()
}

func (s *simulation) rollBack() {
	store := checkpoint.Store{FS: s.store}
	infos, err := store.List(ctx)
	require.NoError(s.t, err)
	infos = slices.DeleteFunc(infos, func(info checkpoint.Info) bool { return info.Abandoned || info.Problem != nil })
	if len(infos) == 0 {
		return
	}
	s.counts["rollback"]++
	s.requireAllRows()
	to := infos[s.random.IntN(len(infos))]
	_, err = store.Rollback(ctx, to.Number, checkpoint.RollbackOptions{})
	require.NoError(s.t, err)
	s.resumable = []int64{to.Status.Step}
	s.restart()
}

// follow lets the follower look at the root. It either reaches the newest version, or says why not.
func (s *simulation) follow() {
	newest, err := checkpoint.Store{FS: s.followed}.Describe(ctx, checkpoint.Newest)
	if errors.Is(err, checkpoint.ErrNoCheckpoint) {
		return
	}
	require.NoError(s.t, err)
	if s.follower == nil {
		disks := map[string]ps.SparseConfig{"0": {Memory: []int64{4 << 10, 28 << 10, 28 << 10}[s.random.IntN(3)], Disk: &s.followerDisk}}
		s.follower, err = ps.Follow(ctx, s.followerOutage.around(s.followed), ps.FollowerOptions{Interval: time.Hour, Disks: disks})
		require.NoError(s.t, err)
		time.Sleep(time.Hour / 2) // so that its looks come while the simulation sleeps
	}
	heal := s.breakSomething(&s.followerDisk, &s.followerOutage)
	defer heal()
	time.Sleep(time.Hour)
	synctest.Wait()
	s.followerDisk.reads.heal() // a full disk stays, since pulls must go on
	_, problem := s.follower.Lag()
	require.NoError(s.t, s.follower.Read(func(v *ps.Version) error {
		if s.worked("look", problem) {
			require.Equal(s.t, newest.UUID, v.Info.UUID)
		} else if newest.UUID != v.Info.UUID {
			s.counts["follower behind"]++
		}
		width := s.table.Layout().PullWidth
		got := make([]float32, simulatedKeys*width)
		for keys := range slices.Chunk(firstKeys(simulatedKeys), 50) { // so that the busiest keys end up cold
			require.NoError(s.t, v.PullSparse("0", keys, got[int(keys[0])*width:][:len(keys)*width]))
		}
		require.True(s.t, slices.Equal(s.pulled[v.Info.Status.Step], got), "the rows of step %d", v.Info.Status.Step)
		return nil
	}))
}

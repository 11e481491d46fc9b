package dataset_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/dataset"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

var small = dataset.Options{Sparse: []string{"user", "items"}, Dense: []dataset.Dense{{Name: "click", Width: 1}}, BatchSize: 4, KeepOrder: true}

func folderOf(t testing.TB, files map[string]string) fs.FS {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666))
	}
	return fs.Local(dir)
}

func firstBatch(t testing.TB, fsys fs.FS, name string, options dataset.Options) (dataset.Batch, error) {
	feed, err := dataset.New(fsys, [][]string{{name}}, options)
	require.NoError(t, err)
	defer feed.Close()
	err = feed.BeginPass(t.Context())
	batch, _ := feed.Next()
	return batch, err
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return packed.String()
}

const clean = "click:1 user:7 items:8 items:18446744073709551615\nother:x user:9 click:0.5\n"

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := dataset.Batch{Len: 2, Keys: [][]uint64{{7, 9}, {8, 1<<64 - 1}}, Lengths: [][]int{{1, 1}, {2, 0}}, Dense: [][]float32{{1, 0.5}}}
	for _, text := range []string{
		clean, gzipped(clean), "\ufeff" + clean, strings.ToUpper(clean), clean + "# the end", "Clicks: 1 May\n\n# a note\n" + clean,
		strings.ReplaceAll(clean, "other:x ", "\ufeff"), // files that were joined
		strings.ReplaceAll(clean, "\n", " \r\n\r\n"), strings.ReplaceAll(clean, " ", "\t"), strings.ReplaceAll(clean, " ", ", "),
	} {
		got, err := firstBatch(t, folderOf(t, map[string]string{"f": text}), "f", small)
		require.NoError(t, err, "%q", text)
		require.Equal(t, want, got, "%q", text)
	}
}

func TestABadLineIsNamed(t *testing.T) {
	packed := gzipped(strings.Repeat(clean, 100))
	for text, message := range map[string]string{
		clean + "\nclick:1 user:-3\n":            `line 4: "user:-3": a key is a whole number`,
		"click:nan user:1\n" + clean:             `line 1: "click:nan": a dense value is a finite number`,
		clean + "user:1\n":                       `line 3: slot "click" has 0 values, want 1`,
		clean + "click:0,5 user:1\n":             `line 3: "5" is not of the form SLOT:VALUE`,
		clean + "a:1\n":                          `line 3: it has none of the slots`,
		"1 0 1 7 2 8 9\n1 0 1 7 2 8 9\n":         `is not of the form SLOT:VALUE`,
		"click:1 user:7\n":                       `no example of the pass has the slot "items"`,
		clean + "click:1 user:73":                `line 3 has no line end, so the file may have been cut short`,
		gzipped(clean + "click:1 user:7"):        `line 3 has no line end`,
		"1:click 7:user 8:items\n":               `"1:click" seem to be KEY:SLOT`,
		"1 7:user 8:items\n0 9:user\n":           `"9:user" seem to be KEY:SLOT`,
		"click:1 7:user 8:items\n":               `"7:user" seem to be KEY:SLOT`,
		"\n":                                     `the pass has no examples`,
		strings.ReplaceAll(clean, "\n", "\r"):    `bare CR`,
		"click:1 user:7 items:8:0.5\n":           `"items:8:0.5" is not of the form SLOT:VALUE`,
		"# a note\rclick:1 user:7 items:8\r":     `bare CR`,
		packed[:len(packed)-12]:                  `unexpected EOF`,
		clean + strings.Repeat("user:1 ", 1<<20): `line 3 is longer than the limit`,
	} {
		_, err := firstBatch(t, folderOf(t, map[string]string{"day-1": text}), "day-1", small)
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, "day-1")
	}
}

func FuzzFile(f *testing.F) {
	f.Add(clean)
	f.Add(gzipped(clean))
	f.Fuzz(func(t *testing.T, text string) {
		disk := memfs.NewDisk()
		require.NoError(t, fs.WriteFile(t.Context(), disk, "f", []byte(text)))
		batch, err := firstBatch(t, disk, "f", small)
		if err == nil {
			require.Len(t, batch.Dense[0], batch.Len)
		}
	})
}

func TestPaddleRecSample(t *testing.T) {
	options := dataset.Options{Sparse: []string{"1", "26"}, Dense: []dataset.Dense{{Name: "click", Width: 1}, {Name: "dense_feature", Width: 13}}, BatchSize: 1000}
	batch, err := firstBatch(t, fs.Local(testenv.Need(t, "CKPT_TEST_DATA")), "criteo/paddlerec_slot.txt", options)
	require.NoError(t, err)
	require.Equal(t, []int{80, 80, 80 * 13}, []int{batch.Len, len(batch.Keys[1]), len(batch.Dense[1])})
}

// days are three passes of two files, with ten examples in each file.
func days(t *testing.T) (fs.FS, [][]string) {
	files, passes := map[string]string{}, make([][]string, 3)
	for i := range 60 {
		name := fmt.Sprint("part-", i/10)
		files[name] += fmt.Sprintf("click:%d user:%d items:%d\n", i%2, 100+i, 1+i%7)
		if i%10 == 0 {
			passes[i/20] = append(passes[i/20], name)
		}
	}
	return folderOf(t, files), passes
}

// train resumes through a cache, saves at every chance, and stops after so many saves.
func train(t *testing.T, root, data fs.FS, passes [][]string, seed uint64, saves int) (users []uint64, rows []float32) {
	ctx := t.Context()
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1}, ps.Place{})
	require.NoError(t, err)
	cache, err := gpu.New(gpu.Local(table), gpu.Options{Slots: []gpu.Slot{{ID: 1}, {ID: 2}}, Prefetch: true})
	require.NoError(t, err)
	defer cache.Close()
	options := small
	options.KeepOrder, options.Seed, options.Cache, options.BatchSize = false, seed, cache, 6
	feed, err := dataset.New(data, passes, options)
	require.NoError(t, err)
	defer feed.Close()
	saver, err := checkpoint.Open(ctx, root, checkpoint.Options{Deltas: true})
	require.NoError(t, err)
	defer saver.Close()
	parts := []checkpoint.Part{{Name: "feed", State: feed}, {Name: "cache", State: cache}, {Name: "table", State: table}, {Name: "users", State: checkpoint.JSON(&users)}}
	if _, err := saver.LoadCheckpoint(ctx, parts...); err != nil {
		require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	}
	saveAndStop := func() bool {
		_, err := saver.SaveCheckpoint(ctx, trainstatus.Status{}, parts...)
		require.NoError(t, err)
		saves--
		return saves == 0
	}

	for !feed.Done() {
		require.NoError(t, feed.BeginPass(ctx))
		for {
			if saveAndStop() {
				return nil, nil
			}
			batch, ok := feed.Next()
			if !ok {
				break
			}
			gradients := slices.Repeat([]float32{1, 0, 0.25, 0.5}, batch.Len)
			require.NoError(t, cache.PushSparseGrad(batch.Keys, [][]float32{gradients, gradients}, 1))
			users = append(users, batch.Keys[0]...)
		}
		require.NoError(t, feed.EndPass(ctx))
		if saveAndStop() {
			return nil, nil
		}
	}
	require.NoError(t, table.Scan(func(_ uint64, row []float32) error {
		rows = append(rows, row...)
		return nil
	}))
	return users, rows
}

func TestResumingAnywhereGivesTheSameBatchesAndRows(t *testing.T) {
	data, passes := days(t)
	wantUsers, wantRows := train(t, memfs.NewDisk(), data, passes, 1, -1)
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(wantUsers))), 60)
	require.False(t, slices.IsSorted(wantUsers))
	other, _ := train(t, memfs.NewDisk(), data, passes, 2, -1)
	require.NotEqual(t, wantUsers, other)

	for saves := 1; saves <= 18; saves++ {
		root := memfs.NewDisk()
		train(t, root, data, passes, 1, saves)
		users, rows := train(t, root, data, passes, 2, -1) // the checkpoint's seed counts
		require.Equal(t, wantUsers, users, "after %d saves", saves)
		require.Equal(t, wantRows, rows)
	}
}

func TestOtherFilesDoNotPassForThoseOfTheCheckpoint(t *testing.T) {
	data, passes := days(t)
	root := memfs.NewDisk()
	first, err := dataset.New(data, passes, small)
	require.NoError(t, err)
	defer first.Close()
	saver, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
	require.NoError(t, err)
	defer saver.Close()
	require.NoError(t, errors.Join(first.BeginPass(t.Context()), first.EndPass(t.Context()), first.BeginPass(t.Context())))
	first.Next()
	trainer{Feed: first, saver: saver}.saveFeed(t)

	resume := func(data fs.FS, passes [][]string) error {
		feed, err := dataset.New(data, passes, small)
		require.NoError(t, err)
		defer feed.Close()
		if _, err := (checkpoint.Store{FS: root}).Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "feed", State: feed}); err != nil {
			return err
		}
		return feed.BeginPass(t.Context())
	}
	require.NoError(t, resume(data, append(passes, passes[0])))
	require.ErrorIs(t, resume(data, passes[1:]), checkpoint.ErrIncompatible)
	require.ErrorIs(t, resume(data, passes[:1]), checkpoint.ErrIncompatible)
	require.ErrorContains(t, resume(folderOf(t, map[string]string{"part-2": clean, "part-3": clean}), passes), "have changed since the checkpoint")
}

func TestWorkersShareEachBatch(t *testing.T) {
	data, _ := days(t)
	options := small
	options.KeepOrder = false
	whole, err := firstBatch(t, data, "part-0", options)
	require.NoError(t, err)
	var users []uint64
	for options.Workers = 3; options.Worker < 3; options.Worker++ {
		share, err := firstBatch(t, data, "part-0", options)
		require.NoError(t, err)
		users = append(users, share.Keys[0]...)
	}
	require.Equal(t, whole.Keys[0], users)
}

// A trainer is a feed and its cache, and a root to save them to.
type trainer struct {
	*dataset.Feed
	cache *gpu.Cache
	saver *checkpoint.Saver
}

func newTrainer(t *testing.T, root fs.FS) trainer {
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1}, ps.Place{})
	require.NoError(t, err)
	cache, err := gpu.New(gpu.Local(table), gpu.Options{Slots: []gpu.Slot{{ID: 1}, {ID: 2}}})
	require.NoError(t, err)
	t.Cleanup(func() { cache.Close() })
	data, passes := days(t)
	options := small
	options.Cache = cache
	feed, err := dataset.New(data, passes, options)
	require.NoError(t, err)
	t.Cleanup(feed.Close)
	saver, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { saver.Close() })
	return trainer{feed, cache, saver}
}

func (r trainer) saveFeed(t *testing.T) {
	_, err := r.saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "feed", State: r.Feed})
	require.NoError(t, err)
}

func (r trainer) resumeFeed(t *testing.T) error {
	_, err := r.saver.LoadCheckpoint(t.Context(), checkpoint.Part{Name: "feed", State: r.Feed})
	require.NoError(t, err)
	return r.BeginPass(t.Context())
}

func TestAFeedDoesNotGoOnWithoutItsCachesTraining(t *testing.T) {
	root := memfs.NewDisk()
	r := newTrainer(t, root)
	require.NoError(t, r.BeginPass(t.Context()))
	r.saveFeed(t)
	r = newTrainer(t, root)
	require.NoError(t, r.resumeFeed(t), "nothing was trained yet")
	r.Next()
	r.saveFeed(t)
	r = newTrainer(t, root)
	require.ErrorContains(t, r.resumeFeed(t), "4 examples")
	r.saveFeed(t)
	require.ErrorContains(t, newTrainer(t, root).resumeFeed(t), "4 examples")
}

func TestAFeedDoesNotGoBackWithoutItsCache(t *testing.T) {
	for passes := range 3 {
		for _, endsPass := range []bool{false, true} {
			r := newTrainer(t, memfs.NewDisk())
			r.saveFeed(t)
			for range passes {
				require.NoError(t, r.BeginPass(t.Context()))
				require.NoError(t, r.EndPass(t.Context()))
			}
			require.NoError(t, r.BeginPass(t.Context()))
			if endsPass {
				require.NoError(t, r.EndPass(t.Context()))
			}
			if r.Done() {
				require.NoError(t, r.resumeFeed(t), "the cache holds nothing")
			} else {
				require.ErrorContains(t, r.resumeFeed(t), "load the cache with the feed")
			}
		}
	}
}

// A crowdedCache drops its first pass, as one does that finds it too large.
type crowdedCache struct {
	*gpu.Cache
	hasRoom bool
}

func (c *crowdedCache) BeginPass(ctx context.Context) error {
	err := c.Cache.BeginPass(ctx)
	if err != nil || c.hasRoom {
		return err
	}
	c.hasRoom = true
	return errors.Join(gpu.ErrTooLarge, c.EndPass(ctx))
}

func TestAPassThatTheCacheDroppedIsQueuedAgain(t *testing.T) {
	data, passes := days(t)
	options := small
	options.Cache = &crowdedCache{Cache: newTrainer(t, memfs.NewDisk()).cache}
	feed, err := dataset.New(data, passes, options)
	require.NoError(t, err)
	defer feed.Close()
	require.ErrorIs(t, feed.BeginPass(t.Context()), gpu.ErrTooLarge)
	require.NoError(t, feed.BeginPass(t.Context()))
}

package checkpoint_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// alwaysDetails gives every share a detail file, however small it is.
const alwaysDetails = math.MinInt64

func (j job) withDetails() job {
	for _, tr := range j {
		tr.SetMaxInlineBytes(alwaysDetails)
	}
	return j
}

func isDetail(name string) bool { return path.Base(name) == "%detail.json" }

func versionOf(t *testing.T, fsys fs.FS, n int64) int {
	data, err := fs.ReadFile(t.Context(), fsys, fmt.Sprintf("ckpt-%08d/manifest.json", n))
	require.NoError(t, err)
	var manifest struct{ Version int }
	require.NoError(t, json.Unmarshal(data, &manifest))
	return manifest.Version
}

// A fixedSnapshot saves itself, and restores nothing.
type fixedSnapshot checkpoint.Snapshot

func (s fixedSnapshot) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return new(checkpoint.Snapshot(s)), nil
}

func (fixedSnapshot) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return &checkpoint.Staged{}, nil
}

func (tr *trainer) saveFixed(ctx context.Context, snapshot fixedSnapshot) (checkpoint.Info, error) {
	return tr.SaveCheckpoint(ctx, trainstatus.Status{}, checkpoint.Part{Name: "fixed", State: snapshot})
}

func TestDetailFilesWorkWithChainsRanksAndCopies(t *testing.T) {
	for name, options := range map[string]checkpoint.Options{
		"plain": {}, "deltas": {Deltas: true}, "incremental": {Incremental: true}, "cached": {Deltas: true, Incremental: true, CacheDir: "set below"},
	} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(t *testing.T, fsys fs.FS) {
				options := options
				if options.CacheDir != "" {
					options.CacheDir = t.TempDir()
				}
				startRanks(t, options, fsys, fsys).withDetails().mustStore(t, 1, 2)
				require.Equal(t, 2, versionOf(t, fsys, 2))

				// The next job builds on those in format 1.
				j := startRanks(t, options, fsys, fsys)
				j.mustStore(t, 3)
				j.mustLoad(t, 3, 0)
				newest, err := load(t.Context(), fsys, checkpoint.Newest)
				require.NoError(t, err)
				require.Equal(t, 1, versionOf(t, fsys, newest.Number))
				require.Equal(t, options.Incremental, len(newest.Ancestors) > 0)

				copied := memfs.NewDisk()
				_, err = checkpoint.Store{FS: fsys}.CopyTo(t.Context(), copied)
				require.NoError(t, err)
				require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, copied))
				_, err = checkpoint.Store{FS: copied}.ExtractMatching(t.Context(), t.TempDir(), checkpoint.ExtractOptions{Number: 1, Merge: true})
				require.NoError(t, err)
			})
		})
	}
}

func TestFormat2IsOnlyForLongListsOfChecksums(t *testing.T) {
	data := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for _, options := range []checkpoint.Options{{}, {Compress: true}} {
		disk := memfs.NewDisk()
		tr := mustOpen(t, disk, options)
		tr.SetMaxInlineBytes(60)
		for _, size := range []int{1 << 20, 4 << 20} {
			file := textFile("weights", string(data[:size]))
			file.SizeHint = 0
			info, err := tr.saveFixed(t.Context(), fixedSnapshot{Files: []checkpoint.File{file}})
			require.NoError(t, err)
			require.EqualValues(t, info.Number, versionOf(t, disk, info.Number))
			require.EqualValues(t, size, info.Bytes)

			c, err := checkpoint.Store{FS: disk}.Inspect(t.Context(), info.Number)
			require.NoError(t, err)
			got, err := c.Source("fixed").Shares[0].Files[0].ReadAll(t.Context())
			require.NoError(t, err)
			require.True(t, bytes.Equal(data[:size], got))
		}
	}
}

func TestDetailOfASnapshotComesBack(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, checkpoint.Options{})
	for _, detail := range []json.RawMessage{nil, json.RawMessage(`[1,2]`)} {
		info, err := tr.saveFixed(t.Context(), fixedSnapshot{Detail: detail})
		require.NoError(t, err)
		require.EqualValues(t, info.Number, versionOf(t, disk, info.Number))
		c, err := checkpoint.Store{FS: disk}.Inspect(t.Context(), info.Number)
		require.NoError(t, err)
		got, err := c.Source("fixed").Shares[0].ReadDetail(t.Context())
		require.NoError(t, err)
		require.Equal(t, detail, got)
	}
	_, err := tr.saveFixed(t.Context(), fixedSnapshot{Detail: json.RawMessage(`[1,`)})
	require.ErrorContains(t, err, "not JSON")
}

func TestARankReadsOnlyTheDetailItNeeds(t *testing.T) {
	bucket := memfs.NewBucket()
	startRanks(t, checkpoint.Options{}, bucket, bucket, bucket).withDetails().mustSave(t, 1)
	var opened sync.Map
	loadStep(t, fstest.Intercept(bucket, func(_ context.Context, call fstest.Call) error {
		if call.Op == "Open" && call.Phase == fstest.Before && isDetail(call.Name) {
			_, isRepeated := opened.LoadOrStore(call.Name, true)
			if isRepeated || !strings.Contains(call.Name, "rank-00000") {
				return fmt.Errorf("%s is not needed", call.Name)
			}
		}
		return nil
	}))
}

func TestDamagedDetailFileIsDamage(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{"flipped": flip, "missing": func([]byte) []byte { return nil }} {
		t.Run(name, func(t *testing.T) {
			inBubbles(t, func(t *testing.T, fsys fs.FS) {
				startRanks(t, checkpoint.Options{}, fsys, fsys).withDetails().mustSave(t, 1, 2)
				rewrite(t, fsys, "ckpt-00000002/counter/rank-00001/%detail.json", damage)
				found, err := checkpoint.Store{FS: fsys}.Verify(t.Context(), 2)
				require.NoError(t, err)
				require.ErrorContains(t, errors.Join(found...), "detail.json")
				startRanks(t, checkpoint.Options{}, fsys, fsys).mustLoad(t, 1, 1)
			})
		})
	}
}

func TestPruneDoesNotCountOnACheckpointWithoutItsDetail(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		startRanks(t, checkpoint.Options{}, fsys).withDetails().mustSave(t, 1, 2)
		require.NoError(t, fsys.Remove(t.Context(), "ckpt-00000002/counter/%detail.json"))
		_, err := checkpoint.Store{FS: fsys}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{SkipVerify: true})
		require.NoError(t, err)
		_, err = load(t.Context(), fsys, 1)
		require.NoError(t, err)
	})
}

func TestSavePastALimitWritesNoData(t *testing.T) {
	huge := textFile("weights", "never written")
	huge.SizeHint = 100 << 40
	halfTheValues := json.RawMessage("[" + strings.Repeat("0,", 4<<20) + "0]")
	for name, test := range map[string]struct {
		snapshot fixedSnapshot
		refusal  string
	}{
		"of one rank":  {fixedSnapshot{Files: []checkpoint.File{huge}}, "one rank's list of files exceeds the limit"},
		"of all ranks": {fixedSnapshot{Meta: halfTheValues, Files: []checkpoint.File{textFile("small", "never written")}}, "all ranks' files exceeds the limit"},
	} {
		t.Run(name, func(t *testing.T) {
			bucket := failWhen(memfs.NewBucket(), errInjected, func(call fstest.Call) bool { return strings.Contains(call.Name, "/fixed/") })
			j := startRanks(t, checkpoint.Options{}, slices.Repeat([]fs.FS{bucket}, 2)...)
			for _, err := range eachRank(2, func(rank int) error {
				_, err := j[rank].saveFixed(t.Context(), test.snapshot)
				return err
			}) {
				require.ErrorContains(t, err, test.refusal)
			}
			j.mustSave(t, 1)
		})
	}
}

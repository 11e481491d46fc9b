package checkpoint_test

import (
	"context"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

type eventLog struct {
	mu     sync.Mutex
	byKind map[checkpoint.EventKind][]checkpoint.Event
}

func (l *eventLog) add(event checkpoint.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byKind == nil {
		l.byKind = map[checkpoint.EventKind][]checkpoint.Event{}
	}
	l.byKind[event.Kind] = append(l.byKind[event.Kind], event)
}

func (l *eventLog) last(t *testing.T, kind checkpoint.EventKind) checkpoint.Event {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	require.NotEmpty(t, l.byKind[kind], "no event of kind %s", kind)
	return l.byKind[kind][len(l.byKind[kind])-1]
}

func TestEventsTellOfEveryOperation(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		var events eventLog
		options.Events, options.Keep.Last = events.add, 2
		view, unplugged := pluggable(fsys)
		j := startRanks(t, options, fs.Retry(view, fs.RetryOptions{}))
		j.mustStore(t, 10, 20)
		unplugged.Store(true)
		time.AfterFunc(time.Second, func() { unplugged.Store(false) })
		j.mustStore(t, 30)
		synctest.Wait()

		saved := events.last(t, checkpoint.EventSave)
		require.NoError(t, saved.Err)
		require.Equal(t, [3]int64{3, 30, int64(2 + len(frozenText))}, [3]int64{saved.Number, saved.Step, saved.Bytes})
		require.ErrorIs(t, events.last(t, checkpoint.EventRetry).Err, errUnplugged)
		pruned := events.last(t, checkpoint.EventPrune)
		require.Equal(t, []int64{1}, pruned.Deleted)
		require.Equal(t, saved.StoredBytes, pruned.StoredBytes)
		if options.CacheDir != "" {
			require.EqualValues(t, 30, events.last(t, checkpoint.EventUpload).Step)
		} else {
			require.GreaterOrEqual(t, saved.Duration, time.Second)
		}

		rewrite(t, fsys, "ckpt-00000003/counter/amount", flip)
		_, err := checkpoint.Store{FS: fsys, Events: events.add}.Load(t.Context(), checkpoint.Newest, j[0].part())
		require.NoError(t, err)
		require.ErrorIs(t, events.last(t, checkpoint.EventFallback).Err, checkpoint.ErrCorrupt)
		require.EqualValues(t, 20, events.last(t, checkpoint.EventLoad).Step)
		require.NoError(t, j.rollBack(t.Context(), 2))
		require.EqualValues(t, 2, events.last(t, checkpoint.EventRollback).Number)
	})
}

// slowState takes a second to capture, and a minute to write.
type slowState struct{ counter }

func (*slowState) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	time.Sleep(time.Second)
	return &checkpoint.Snapshot{Files: []checkpoint.File{{Name: "slow", Write: func(context.Context, io.Writer) error {
		time.Sleep(time.Minute)
		return nil
	}}}}, nil
}

func TestManifestRecordsSaveTimeAndStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		tr, part := mustOpen(t, disk, checkpoint.Options{}), checkpoint.Part{Name: "slow", State: new(slowState)}
		_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, part)
		require.NoError(t, err)
		_, err = tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{}, part)
		require.NoError(t, err)
		require.NoError(t, tr.Close())

		infos, err := checkpoint.Store{FS: disk}.List(t.Context())
		require.NoError(t, err)
		require.Equal(t, []time.Duration{61 * time.Second, 61 * time.Second, 61 * time.Second, time.Second},
			[]time.Duration{infos[0].SaveTime, infos[0].Stall, infos[1].SaveTime, infos[1].Stall})
	})
}

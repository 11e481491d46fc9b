package journal

import (
	"bytes"
	"encoding/xml"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
)

// A job makes a step each second, and a save that stalls for two seconds every tenth step.
type job struct {
	*Recorder
	mu       sync.Mutex
	position Position
}

func startJob(t *testing.T, fsys fs.FS, from int64) *job {
	j := &job{position: Position{First: Point{from, time.Now()}, Last: Point{from, time.Now()}}}
	j.Recorder = NewRecorder(t.Context(), fsys, Options{ByClock: true, Position: func() Position {
		j.mu.Lock()
		defer j.mu.Unlock()
		return j.position
	}})
	return j
}

func (j *job) reach(step int64, ending Ending) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.position.Last, j.position.Ending = Point{step, time.Now()}, ending
}

func (j *job) train(from, to int64) {
	for step := from + 1; step <= to; step++ {
		time.Sleep(time.Second)
		j.reach(step, "")
		if step%10 == 0 && step < to {
			time.Sleep(2 * time.Second)
			j.Saved(step, 2*time.Second, 2*time.Second, true)
		}
	}
}

func summary(t *testing.T, fsys fs.FS) Report {
	starts, err := Read(t.Context(), fsys)
	require.NoError(t, err)
	return Summarize(starts)
}

func TestTheTimeAddsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := memfs.NewBucket()
		killed := startJob(t, store, 0)
		killed.train(0, 27)
		killed.reach(27, Killed)
		killed.Close()
		time.Sleep(30 * time.Second)

		j := startJob(t, store, 20)
		j.train(20, 35)
		j.RolledBack(35, 10, 0)
		j.train(10, 40)
		j.reach(40, Finished)
		j.Close()

		r := summary(t, store)
		require.EqualValues(t, []int64{2, 40, 7 + 25}, []int64{r.Starts, r.StepsKept, r.StepsRedone})
		require.Equal(t, []float64{40, 32, 10, 30, 112}, []float64{
			r.Useful.Seconds(), r.Redone.Seconds(), r.Stall.Seconds(), r.Downtime.Seconds(), r.Elapsed.Seconds(),
		})
		require.InDelta(t, 40.0/112, r.Goodput(), 1e-9)
		require.EqualValues(t, 18, r.IntervalSteps, "the root of 2 × 2 s × 82 s")

		var picture bytes.Buffer
		require.NoError(t, r.DrawTimeline(&picture, "<a> & b"))
		require.NotContains(t, picture.String(), "<a>")
		decoder := xml.NewDecoder(&picture)
		_, err := decoder.Token()
		for err == nil {
			_, err = decoder.Token()
		}
		require.ErrorIs(t, err, io.EOF)
	})
}

func TestTheRecordOfALostMachineIsSmallAndNearlyUpToDate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := memfs.NewBucket()
		j := startJob(t, store, 0)
		defer j.Close()
		j.train(0, 5000)
		synctest.Wait()
		life := summary(t, store).Lives[0]
		require.InEpsilon(t, 5000, life.Last.Step, 0.021)
		require.InDelta(t, 0.75*mostMarks, len(life.Marks), 0.25*mostMarks)
		files, err := listFiles(t.Context(), store)
		require.NoError(t, err)
		require.Len(t, files, 1)
	})
}

func TestOnlyTheNewestRecordsStayAndDamageIsPassedOver(t *testing.T) {
	store := memfs.NewBucket()
	for range mostStarts + 3 {
		startJob(t, store, 0).Close()
	}
	files, err := listFiles(t.Context(), store)
	require.NoError(t, err)
	cutShort := files[len(files)-1]
	cutShort.version += 100
	require.NoError(t, fs.WriteFile(t.Context(), store, cutShort.path(), []byte(`{"num`)))
	r := summary(t, store)
	require.EqualValues(t, mostStarts+3, r.Starts)
	require.Len(t, r.Lives, mostStarts)
}

func TestTheNextStartCompletesARecord(t *testing.T) {
	at := func(step, second int64) Point { return Point{step, time.Unix(second, 0)} }
	lost := Start{Position: Position{First: at(0, 0), Last: at(10, 10)}}
	next := Start{Position: Position{First: at(20, 60), Last: at(20, 60)}, Lowest: 20}
	r := Summarize([]Start{lost, next})
	require.Equal(t, []any{Killed, at(20, 20), int64(0)}, []any{r.Lives[0].Ending, r.Lives[0].Last, r.StepsRedone})

	next.Predecessor = new(at(24, 24))
	r = Summarize([]Start{lost, next})
	require.Equal(t, []any{int64(4), 36 * time.Second}, []any{r.StepsRedone, r.Downtime})
}

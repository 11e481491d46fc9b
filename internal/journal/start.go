// Package journal keeps a small record of each start of a job in its root, and works out from
// those where the job's time went. No checkpoint depends on a record, so a failure to write
// one is never an error.
package journal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

const (
	dir        = ".ckpt/starts"
	mostStarts = 500
	mostMarks  = 128
)

// An Ending says how a start ended. It is empty while the job runs, and if nothing outlived it.
type Ending string

// The endings.
const (
	Finished Ending = "finished"
	Stopped  Ending = "stopped" // by a signal, after a last save
	Left     Ending = "left"    // by the trainer's own choice, or its own error
	Failed   Ending = "failed"
	Killed   Ending = "killed"
)

// A Point is a step, and when the job was there.
type Point struct {
	Step int64     `json:"step"`
	Time time.Time `json:"time"`
}

// A Position is how far a start has come.
type Position struct {
	// First is where its first step began. It is zero until then.
	First Point `json:"first"`
	// Last is where its last complete step ended.
	Last   Point  `json:"last"`
	Ending Ending `json:"ending,omitempty"`
}

// A Start is the record of one run of the trainer. docs/reference/format.md describes it.
type Start struct {
	// Number counts the root's starts from 1.
	Number int64 `json:"number"`
	Position
	// Predecessor is where the start before was last seen on this machine, if that left no record of its end.
	Predecessor *Point `json:"predecessor,omitempty"`

	Saves    int           `json:"saves"`
	SaveTime time.Duration `json:"save_ns"`
	// StallAtEnd is the part of Stall that came after the last step.
	Stall        time.Duration `json:"stall_ns"`
	StallAtEnd   time.Duration `json:"stall_at_end_ns"`
	LongestStall time.Duration `json:"longest_stall_ns"`
	// RolledBack counts the steps that rollbacks have dropped, and Lowest is the lowest step that it has been at.
	RolledBack   int64         `json:"rolled_back"`
	Lowest       int64         `json:"lowest"`
	RollbackTime time.Duration `json:"rollback_ns"`
	// Unhealthy counts such saves, and LastUnhealthy describes the last.
	Unhealthy     int    `json:"unhealthy,omitempty"`
	LastUnhealthy string `json:"last_unhealthy,omitempty"`
	// Marks are spread over the start, and thinned out as they grow many.
	Marks []Mark `json:"marks"`
}

// A Mark is a save of a step, or a rollback from it.
type Mark struct {
	Point
	BackTo *int64 `json:"back_to,omitempty"`
}

// A file holds one version of a record. A store cannot replace a file, so each version has its own.
type file struct {
	number, version int64
	writer          string
}

const nameFormat = "%08d.%08d.%36s.json"

func (f file) path() string {
	return path.Join(dir, fmt.Sprintf(nameFormat, f.number, f.version, f.writer))
}

// listFiles returns them in order.
func listFiles(ctx context.Context, fsys fs.FS) (files []file, err error) {
	entries, err := fsys.List(ctx, dir)
	for _, entry := range entries {
		var f file
		if _, err := fmt.Sscanf(entry.Name, nameFormat, &f.number, &f.version, &f.writer); err == nil {
			files = append(files, f)
		}
	}
	return files, err
}

// Read returns the root's records, oldest first. One that is damaged is left out.
func Read(ctx context.Context, fsys fs.FS) (starts []Start, err error) {
	// A running job may replace its record between the listing and the read.
	for range 3 {
		var isWhole bool
		if starts, isWhole, err = readOnce(ctx, fsys); isWhole || err != nil {
			break
		}
	}
	return starts, err
}

func readOnce(ctx context.Context, fsys fs.FS) (_ []Start, isWhole bool, _ error) {
	files, err := listFiles(ctx, fsys)
	if err != nil {
		return nil, false, err
	}
	versions := map[string][]file{}
	for _, f := range files {
		key := fmt.Sprintf("%08d.%s", f.number, f.writer)
		versions[key] = append(versions[key], f)
	}
	keys := slices.Sorted(maps.Keys(versions))
	starts := make([]Start, len(keys))
	err = parallel.Each(ctx, parallel.Requests(len(keys)), len(keys), func(ctx context.Context, i int) (err error) {
		starts[i], err = readNewest(ctx, fsys, versions[keys[i]])
		return err
	})
	starts = slices.DeleteFunc(starts, func(s Start) bool { return s.First.Time.IsZero() })
	return starts, len(starts) == len(keys), err
}

// readNewest passes over a version that a crash has cut short.
func readNewest(ctx context.Context, fsys fs.FS, versions []file) (Start, error) {
	for _, f := range slices.Backward(versions) {
		data, err := fs.ReadFile(ctx, fsys, f.path())
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return Start{}, err
		}
		var s Start
		if json.Unmarshal(data, &s) == nil {
			return s, nil
		}
	}
	return Start{}, nil
}

package disk

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/cockroachdb/pebble/v2/objstorage/objstorageprovider"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A read may have to look into every sublevel, so writers wait while there are more.
const maxSublevels = 24

// Write implements tiered.Cold.
func (d *database) Write(fill func(tiered.Put) error) error {
	d.awaitCompactions()
	r := &run{database: d}
	err := fill(func(position uint64, value []byte) error { return d.folder.describe(r.put(position, value)) })
	err = errors.Join(err, d.folder.describe(r.closeFile()))
	if err == nil && len(r.paths) > 0 {
		err = d.folder.describe(d.db.Ingest(context.Background(), r.paths))
	}
	if err != nil {
		for _, path := range r.paths {
			_ = d.files.Remove(path) // or else it goes with the folder
		}
	}
	return err
}

// awaitCompactions does not wait for those that have failed, which Pebble repeats only later.
func (d *database) awaitCompactions() {
	for m := d.db.Metrics(); m.Levels[0].Sublevels > maxSublevels && m.Compact.NumInProgress > 0; m = d.db.Metrics() {
		time.Sleep(2 * time.Millisecond)
	}
}

// A run is the files of one Write.
type run struct {
	*database
	paths []string
	file  *sstable.Writer
	bytes int
	key   []byte
}

func (r *run) put(position uint64, value []byte) error {
	if r.file == nil {
		path := filepath.Join(r.dir.Name(), fmt.Sprintf("run-%d.sst", r.runs.Add(1)))
		file, err := r.files.Create(path, vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
		r.paths = append(r.paths, path)
		r.file = sstable.NewWriter(objstorageprovider.NewFileWritable(file), r.options.MakeWriterOptions(0, r.db.TableFormat()))
	}
	r.key, r.bytes = keyAt(r.key, position), r.bytes+len(value)
	if err := r.file.Set(r.key, value); err != nil || r.bytes < fileBytes {
		return err
	}
	return r.closeFile()
}

func (r *run) closeFile() error {
	file := r.file
	r.file, r.bytes = nil, 0
	if file == nil {
		return nil
	}
	return file.Close()
}

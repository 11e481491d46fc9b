package disk

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/ckpt/ckpt/ps/internal/tiered"
)

const (
	fileBytes  = 16 << 20
	blockBytes = 8 << 10
)

// A database implements tiered.Cold. It is written only by ingesting whole files, so that a
// failure reaches the caller, where a memtable's would come later and block all writes.
type database struct {
	reader
	db      *pebble.DB
	options *pebble.Options
	files   *scratchFS
	dir     *os.File

	runs atomic.Int64
}

func openDatabase(folder Folder, dir *os.File, disk vfs.FS, cacheBytes int64) (*database, error) {
	d := &database{dir: dir, files: &scratchFS{FS: vfs.NewMem(), disk: disk}}
	d.options = &pebble.Options{
		FS:                  d.files,
		FormatMajorVersion:  pebble.FormatNewest,
		CacheSize:           max(cacheBytes, 1<<20),
		DisableWAL:          true,
		DisableTableStats:   true,
		MemTableSize:        64 << 10,
		MaxManifestFileSize: 1 << 20,
		Logger:              quietLogger{pebble.DefaultLogger},
		// A read of damaged data is to fail, and not to end the process.
		EventListener: &pebble.EventListener{DataCorruption: func(pebble.DataCorruptionInfo) {}},
	}
	d.options.Experimental.ReadSamplingMultiplier = -1
	for level := range d.options.Levels {
		d.options.TargetFileSizes[level] = fileBytes
		d.options.Levels[level] = pebble.LevelOptions{BlockSize: blockBytes, FilterPolicy: bloom.FilterPolicy(10)}
	}
	d.options.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.DBCompressionNone })
	d.options.EnsureDefaults()
	var err error
	d.db, err = pebble.Open(dir.Name(), d.options)
	d.reader = reader{folder, d.db}
	return d, err
}

type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any)  {}
func (quietLogger) Errorf(string, ...any) {}

func (d *database) Snapshot() tiered.Reader { return reader{d.folder, d.db.NewSnapshot()} }

func (d *database) Close() {
	d.reader.Close()
	removeSubfolder(d.dir)
}

// A reader implements tiered.Reader.
type reader struct {
	folder Folder
	source pebble.Reader
}

func keyAt(buffer []byte, position uint64) []byte {
	return binary.BigEndian.AppendUint64(buffer[:0], position)
}

// iterate returns the error of visit as it is, and describes the disk's.
func (r reader) iterate(options *pebble.IterOptions, visit func(*pebble.Iterator) error) error {
	it, err := r.source.NewIter(options)
	if err != nil {
		return r.folder.describe(err)
	}
	err = visit(it)
	return errors.Join(err, r.folder.describe(it.Close()))
}

func (r reader) Get(positions []uint64, fn func(i int, value []byte) error) error {
	// Most lookups of a growing table are for keys that it lacks, so the last level's filters pay too.
	return r.iterate(&pebble.IterOptions{UseL6Filters: true}, func(it *pebble.Iterator) (err error) {
		var key []byte
		// The next seek would forget an error.
		for i := 0; i < len(positions) && err == nil && it.Error() == nil; i++ {
			key = keyAt(key, positions[i])
			found := it.SeekPrefixGE(key)
			if found {
				err = fn(i, it.Value())
			}
		}
		return err
	})
}

func (r reader) Scan(first, last uint64, fn func(value []byte) error) error {
	bounds := &pebble.IterOptions{LowerBound: keyAt(nil, first)}
	if last < math.MaxUint64 {
		bounds.UpperBound = keyAt(nil, last+1)
	}
	return r.iterate(bounds, func(it *pebble.Iterator) error {
		for it.First(); it.Valid(); it.Next() {
			if err := fn(it.Value()); err != nil {
				return err
			}
		}
		return nil
	})
}

func (r reader) Close() { _ = r.source.Close() }

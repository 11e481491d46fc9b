package slots

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

const recordFile = "record"

// An ID names a save to memory. It is the same on all ranks.
type ID struct {
	Writer string `json:"writer"`
	// Opened is the writer's first claim, and Call counts its saves to memory, skipped ones included.
	Opened int64 `json:"opened"`
	Call   int64 `json:"call"`
	Step   int64 `json:"step"`
}

// Compare orders saves by when they were made.
func (id ID) Compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Opened, other.Opened), cmp.Compare(id.Call, other.Call), cmp.Compare(id.Step, other.Step))
}

// A Place says where a save stands among the numbers of its root.
type Place struct {
	// Head is the highest number that was committed when the writer had opened the root.
	Head int64 `json:"head"`
	// Committed is the writer's last number that it knew to be committed, or 0.
	Committed int64 `json:"committed"`
	// Next is the number of the writer's next durable save or rollback.
	Next int64 `json:"next"`
}

// A Record describes the share that a slot holds.
type Record struct {
	ID      ID               `json:"id"`
	Rank    int              `json:"rank"`
	Place   Place            `json:"place"`
	Receipt *format.Manifest `json:"receipt"`
}

// A Slot is a folder for one rank's share of one save. It counts only while it has a record, which
// is removed first and written last. As an FS it creates and opens the share's files by their stored paths.
type Slot struct {
	fs.FS
	Name string
}

func fileName(storedPath string) string {
	sum := format.ChecksumOf([]byte(storedPath))
	return fmt.Sprintf("%x", sum[:12])
}

// Create implements [fs.FS].
func (s Slot) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	return s.FS.Create(ctx, path.Join(s.Name, fileName(name)), sizeHint, write)
}

// Open implements [fs.FS].
func (s Slot) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	return s.FS.Open(ctx, path.Join(s.Name, fileName(name)), offset, length)
}

// Stat implements [fs.FS].
func (s Slot) Stat(ctx context.Context, name string) (fs.Entry, error) {
	return s.FS.Stat(ctx, path.Join(s.Name, fileName(name)))
}

// fill replaces what the slot holds. write stores the files, and completes the record.
func (s Slot) fill(ctx context.Context, record *Record, write func(Slot) error) error {
	if err := s.Remove(ctx, path.Join(s.Name, recordFile)); err != nil {
		return err
	}
	if err := write(s); err != nil {
		return err
	}
	if err := s.removeOtherFiles(ctx, record.Receipt); err != nil {
		return err
	}
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	sum := format.ChecksumOf(data)
	return fs.WriteFile(ctx, s.FS, path.Join(s.Name, recordFile), slices.Concat(sum[:], data))
}

func (s Slot) removeOtherFiles(ctx context.Context, receipt *format.Manifest) error {
	wanted := map[string]bool{}
	for _, object := range receipt.Objects() {
		wanted[fileName(object.Path)] = true
	}
	entries, err := s.List(ctx, s.Name)
	for _, entry := range entries {
		if err == nil && !wanted[entry.Name] {
			err = s.Remove(ctx, path.Join(s.Name, entry.Name))
		}
	}
	return err
}

// readRecord returns nil for a slot that is being written, or whose record is damaged.
func (s Slot) readRecord(ctx context.Context) (*Record, error) {
	data, err := fs.ReadFile(ctx, s.FS, path.Join(s.Name, recordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	const sumSize = len(format.Checksum{})
	if err != nil || len(data) < sumSize {
		return nil, err
	}
	record, sum := new(Record), format.ChecksumOf(data[sumSize:])
	if !bytes.Equal(sum[:], data[:sumSize]) || json.Unmarshal(data[sumSize:], record) != nil || record.Receipt == nil || record.Receipt.Validate() != nil {
		return nil, nil
	}
	return record, nil
}

// Verify reads every byte of the share that receipt describes.
func (s Slot) Verify(ctx context.Context, receipt *format.Manifest) error {
	discard := func(_ context.Context, _ string, _ int64, write func(io.Writer) error) error {
		return write(io.Discard)
	}
	return chunk.NewReader(nil, nil).CopyObjects(ctx, receipt, chunk.Folder{FS: s, Dir: "."}, discard)
}

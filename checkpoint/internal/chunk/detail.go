package chunk

import (
	"context"
	"io"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Share is the files of one of a manifest's shares, open for reading.
type Share struct {
	Files []*File
	// Detail is nil unless the share has a detail file.
	Detail *File

	manifest *format.Manifest
	record   *format.Share

	// turn is held while the detail file is read, and guards what that sets.
	turn *semaphore.Weighted
	// unabridged stands in for Files once the detail file has been read.
	unabridged []*File
	records    []format.File
	// adapt, if set, changes each record before it is opened.
	adapt func(*format.File)
}

// Share opens one of m's shares. It does no I/O: the first read of an abridged file
// fetches the detail file.
func (r *Reader) Share(home *Home, m *format.Manifest, record *format.Share) *Share {
	return r.openShare(home, &Share{manifest: m, record: record})
}

// storedShare opens a share's objects as they are stored. Packed files stay packed.
func (r *Reader) storedShare(home *Home, m *format.Manifest, record *format.Share) *Share {
	return r.openShare(home, &Share{manifest: m, record: record, adapt: func(f *format.File) { f.Packed = nil }})
}

func (r *Reader) openShare(home *Home, s *Share) *Share {
	s.Files = s.openFiles(r, home, s.record.Files)
	if s.record.Detail != nil {
		s.Detail, s.turn = r.file(home, s.record.Detail), semaphore.NewWeighted(1)
	}
	return s
}

func (s *Share) openFiles(r *Reader, home *Home, records []format.File) []*File {
	files := make([]*File, len(records))
	for i := range records {
		record := &records[i]
		if s.adapt != nil {
			record = new(*record)
			s.adapt(record)
		}
		files[i] = r.file(home, record)
		files[i].share, files[i].index = s, i
	}
	return files
}

// Objects returns the Files and the Detail.
func (s *Share) Objects() []*File {
	if s.Detail == nil {
		return s.Files
	}
	return append([]*File{s.Detail}, s.Files...)
}

// ReadValue returns what the share's Kind keeps in the detail file, or nil. It may be
// large, so it is not remembered.
func (s *Share) ReadValue(ctx context.Context) ([]byte, error) {
	if s.Detail == nil {
		return nil, nil
	}
	if err := s.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.turn.Release(1)
	return s.readDetail(ctx)
}

// Records returns the records of the Files, with their checksums and pieces.
func (s *Share) Records(ctx context.Context) ([]format.File, error) {
	if s.Detail == nil {
		return s.record.Files, nil
	}
	_, err := s.unabridgedFiles(ctx, "")
	if err != nil {
		return nil, err
	}
	return s.records, nil
}

// unabridgedFiles reads the detail file for the first reader that gets to it.
func (s *Share) unabridgedFiles(ctx context.Context, reader string) (_ []*File, err error) {
	wait.Yield(ctx, reader)
	if err := s.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.turn.Release(1)
	wait.Yield(ctx, reader)
	if s.unabridged == nil {
		_, err = s.readDetail(ctx)
	}
	return s.unabridged, err
}

func (s *Share) readDetail(ctx context.Context) (value []byte, _ error) {
	// Grow as bytes verify, so that a manifest alone cannot demand memory.
	r := s.Detail.Open(ctx, 0, -1)
	defer r.Close()
	data, err := io.ReadAll(r)
	if err != nil {
		return nil, err
	}
	detail, err := s.manifest.DecodeDetail(s.record, data)
	if err == nil && s.unabridged == nil {
		s.records, s.unabridged = detail.Files, s.openFiles(s.Detail.reader, s.Detail.home, detail.Files)
	}
	return detail.Value, err
}

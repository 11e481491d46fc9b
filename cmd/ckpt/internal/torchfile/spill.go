package torchfile

import (
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

// A spill is a temporary file for decompressed input, in which a view can then read anywhere.
// It has no name, so not even a killed process leaves it behind.
type spill struct {
	mu   sync.Mutex
	file *os.File
	size int64
}

// add fails if the input expands to more than limit bytes.
func (s *spill) add(packed infile.File, limit int64, decompress func(io.Reader) (io.ReadCloser, error)) (infile.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.create(); err != nil {
		return packed, err
	}
	start := s.size
	err := packed.Use(func(data io.ReaderAt) error {
		plain, err := decompress(io.NewSectionReader(data, 0, packed.Size))
		if err != nil {
			return err
		}
		defer plain.Close()
		size, err := io.Copy(s.file, io.LimitReader(plain, limit+1))
		s.size += size
		if size > limit {
			return fmt.Errorf("it expands to more than the %d bytes that it should hold", limit)
		}
		return err
	})
	file := s.file
	whole := infile.File{Name: packed.Name, Use: func(use func(io.ReaderAt) error) error { return use(file) }}
	return whole.Section(start, s.size-start), err
}

func (s *spill) create() (err error) {
	if s.file != nil {
		return nil
	}
	if s.file, err = os.CreateTemp("", "ckpt-import-"); err != nil {
		return err
	}
	return os.Remove(s.file.Name())
}

func (s *spill) close() error {
	if s.file == nil {
		return nil
	}
	return s.file.Close()
}

package infile

import (
	"errors"
	"fmt"
	"io"
)

// A File is an input that is open only while it is used, since a checkpoint may have thousands.
type File struct {
	Name string
	Size int64
	Use  func(use func(io.ReaderAt) error) error
}

// Read is Use, and names the file in any error.
func (f File) Read(read func(io.ReaderAt) error) error {
	if err := f.Use(read); err != nil {
		return fmt.Errorf("%s: %w", f.Name, err)
	}
	return nil
}

// Section returns a range of f.
func (f File) Section(offset, size int64) File {
	return File{f.Name, size, func(use func(io.ReaderAt) error) error {
		return f.Use(func(data io.ReaderAt) error { return use(io.NewSectionReader(data, offset, size)) })
	}}
}

// ReadFull fills data from that offset.
func ReadFull(file io.ReaderAt, data []byte, offset int64) error {
	n, err := file.ReadAt(data, offset)
	switch {
	case n == len(data):
		return nil
	case errors.Is(err, io.EOF):
		return ErrTruncated
	}
	return err
}

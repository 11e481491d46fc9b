package torchfile

import (
	"archive/zip"
	"cmp"
	"compress/flate"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/internal/parallel"
)

const (
	pickleName    = "data.pkl"
	parallelReads = 8
)

var errBigEndian = errors.New("it was saved on a big-endian machine; load it and save it again on a little-endian one")

// openZip locates the pickle and the storages, and checks them against their checksums.
func (r *Reader) openZip(ctx context.Context, s *saved, file infile.File, data io.ReaderAt) error {
	archive, err := zip.NewReader(data, file.Size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // no name becomes a path here
		return fmt.Errorf("the archive is damaged or was cut short: %w", err)
	}
	left := uint64(file.Size)
	for _, entry := range archive.File {
		if entry.CompressedSize64 > left {
			return errors.New("the archive's entries are larger than the file")
		}
		left -= entry.CompressedSize64
	}
	entries := make([]infile.File, len(archive.File))
	err = parallel.Each(ctx, parallelReads, len(entries), func(ctx context.Context, i int) (err error) {
		if entries[i], err = r.openEntry(ctx, file, archive.File[i]); err != nil {
			return fmt.Errorf("its entry %.100q: %w", archive.File[i].Name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	byName := map[string]infile.File{}
	for i, entry := range archive.File {
		_, name, _ := strings.Cut(entry.Name, "/") // all lie in one folder
		byName[name] = entries[i]
		if key, isStorage := strings.CutPrefix(name, "data/"); isStorage {
			s.storages[key] = entries[i]
		}
	}
	s.pickleFile = byName[pickleName]
	switch {
	case byName["constants.pkl"].Use != nil:
		return errors.New("it is a TorchScript program; convert it with torch.save(torch.jit.load(PATH).state_dict(), OUT)")
	case s.pickleFile.Use == nil:
		return errors.New("it is a zip archive, but not one of torch.save")
	case byName["byteorder"].Size == int64(len("big")):
		return errBigEndian
	}
	return nil
}

func (r *Reader) openEntry(ctx context.Context, file infile.File, entry *zip.File) (infile.File, error) {
	offset, err := entry.DataOffset()
	if err != nil {
		return file, err
	}
	contents := file.Section(offset, int64(entry.CompressedSize64))
	if entry.Method == zip.Deflate { // torch.save never compresses, but torch.load takes a file that was zipped again
		inflate := func(in io.Reader) (io.ReadCloser, error) { return flate.NewReader(in), nil }
		contents, err = r.spill.add(contents, int64(min(entry.UncompressedSize64, 1<<56)), inflate)
	} else if entry.Method != zip.Store {
		err = zip.ErrAlgorithm
	}
	if err != nil || entry.CRC32 == 0 { // as after torch.serialization.set_crc32_options(False)
		return contents, err
	}
	return contents, contents.Use(func(data io.ReaderAt) error {
		sum, buffer := uint32(0), make([]byte, min(contents.Size, 256<<10))
		for at := int64(0); at < contents.Size; at += int64(len(buffer)) {
			buffer = buffer[:min(int64(len(buffer)), contents.Size-at)]
			if err := cmp.Or(ctx.Err(), infile.ReadFull(data, buffer, at)); err != nil {
				return err
			}
			sum = crc32.Update(sum, crc32.IEEETable, buffer)
		}
		if sum != entry.CRC32 {
			return errors.New("it is damaged: its checksum does not match")
		}
		return nil
	})
}

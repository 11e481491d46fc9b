package importer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
)

// localWeights is the safetensors files and indexes that go into one part. They are
// read once all are known, since an index decides which of them count.
type localWeights struct {
	weights.Folder
	known map[string]*weights.File // by name
	// prefixes and isNamed hold for the files that were given or found in a folder.
	prefixes map[*weights.File]string
	isNamed  map[*weights.File]bool
}

func (im *importer) addWeightFile(at location, isNamed bool) error {
	part := im.partFor(at)
	if part.local == nil {
		part.local = &localWeights{known: map[string]*weights.File{}, prefixes: map[*weights.File]string{}, isNamed: map[*weights.File]bool{}}
		part.local.Find = part.local.lookUp
	}
	local := part.local
	file := local.lookUp(filepath.ToSlash(filepath.Clean(at.path)), 0)
	if file == nil {
		return fmt.Errorf("%s: %w", at.path, fs.ErrNotExist)
	}
	if _, isListed := local.prefixes[file]; !isListed {
		local.Files, local.prefixes[file] = append(local.Files, file), at.prefix
	}
	local.isNamed[file] = local.isNamed[file] || isNamed
	return nil
}

// lookUp leaves any trouble but absence to the first read of the file.
func (l *localWeights) lookUp(name string, _ int) *weights.File {
	if file := l.known[name]; file != nil {
		return file
	}
	path := filepath.FromSlash(name)
	checked, statErr := os.Stat(path)
	if errors.Is(statErr, fs.ErrNotExist) {
		return nil
	}
	file := &weights.File{Name: name, Label: path}
	if statErr == nil {
		file.Size = checked.Size()
	}
	file.Open = func(_ context.Context, offset, length int64) (io.ReadCloser, error) {
		if statErr != nil {
			return nil, statErr
		}
		f, err := openRegular(path)
		if err != nil {
			return nil, err
		}
		return localRange{io.NewSectionReader(f, offset, length), f, checked}, nil
	}
	l.known[name] = file
	return file
}

// A localRange fails to close if its file is no longer the one that was checked.
type localRange struct {
	io.Reader
	file    *os.File
	checked os.FileInfo
}

func (r localRange) Close() error {
	defer r.file.Close()
	if err := checkUnchanged(r.file, r.checked); err != nil {
		return fmt.Errorf("%s: %w", r.file.Name(), err)
	}
	return nil
}

// addWeightSets adds the tensors and metadata of the part's safetensors files.
func (im *importer) addWeightSets(ctx context.Context, part *tensorFiles) error {
	local := part.local
	if local == nil {
		return nil
	}
	for _, set := range local.Sets(ctx) {
		isNamed := slices.ContainsFunc(set.Files, func(file *weights.File) bool { return local.isNamed[file] })
		if set.PassedOverFor != nil && !isNamed {
			im.notef("skipped %s, which %s does not list; name it to import it", set.First.Label, set.PassedOverFor.Label)
			continue
		}
		if set.Err != nil {
			return set.Err
		}
		im.Notes = append(im.Notes, set.Notes...)
		prefix := local.prefixes[set.First]
		for _, file := range set.Files {
			part.metadata[prefix+filepath.Base(file.Label)] = file.Header.Metadata
		}
		for _, w := range set.Weights {
			t := inputTensor{w.Entry, w.Pieces[0].File.Label, w.Write}
			t.Name = prefix + w.Name
			if err := part.addTensor(t); err != nil {
				return fmt.Errorf("%s: %w", t.path, err)
			}
		}
	}
	return nil
}

package convert

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// localWeights is the safetensors files and indexes that go into one part. They are
// read once all are known, since an index decides which of them count.
type localWeights struct {
	weightFolder
	known map[string]*weightFile // by name
	// prefixes and isNamed hold for the files that were given or found in a folder.
	prefixes map[*weightFile]string
	isNamed  map[*weightFile]bool
}

func (im *importer) addWeightFile(at location, isNamed bool) error {
	part := im.partFor(at)
	if part.local == nil {
		part.local = &localWeights{known: map[string]*weightFile{}, prefixes: map[*weightFile]string{}, isNamed: map[*weightFile]bool{}}
		part.local.find = part.local.lookUp
	}
	local := part.local
	file := local.lookUp(filepath.ToSlash(filepath.Clean(at.path)), 0)
	if file == nil {
		return fmt.Errorf("%s: %w", at.path, fs.ErrNotExist)
	}
	if _, isListed := local.prefixes[file]; !isListed {
		local.files, local.prefixes[file] = append(local.files, file), at.prefix
	}
	local.isNamed[file] = local.isNamed[file] || isNamed
	return nil
}

// lookUp leaves any trouble but absence to the first read of the file.
func (l *localWeights) lookUp(name string, _ int) *weightFile {
	if file := l.known[name]; file != nil {
		return file
	}
	path := filepath.FromSlash(name)
	checked, statErr := os.Stat(path)
	if errors.Is(statErr, fs.ErrNotExist) {
		return nil
	}
	file := &weightFile{name: name, label: path}
	if statErr == nil {
		file.size = checked.Size()
	}
	file.open = func(_ context.Context, offset, length int64) (io.ReadCloser, error) {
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
	for _, set := range local.sets(ctx) {
		isNamed := slices.ContainsFunc(set.files, func(file *weightFile) bool { return local.isNamed[file] })
		if set.passedOverFor != nil && !isNamed {
			im.notef("skipped %s, which %s does not list; name it to import it", set.first.label, set.passedOverFor.label)
			continue
		}
		if set.err != nil {
			return set.err
		}
		im.Notes = append(im.Notes, set.notes...)
		prefix := local.prefixes[set.first]
		for _, file := range set.files {
			part.metadata[prefix+filepath.Base(file.label)] = file.header.Metadata
		}
		for _, w := range set.weights {
			t := inputTensor{w.Entry, w.pieces[0].file.label, w.write}
			t.Name = prefix + w.Name
			if err := part.addTensor(t); err != nil {
				return fmt.Errorf("%s: %w", t.path, err)
			}
		}
	}
	return nil
}

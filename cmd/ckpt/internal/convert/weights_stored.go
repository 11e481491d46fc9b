package convert

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
)

// A storedFolder is the weights in a part that holds plain files, such as a committed
// folder. The shards of one model may be spread over its ranks.
type storedFolder struct {
	weightFolder
	part   string
	stored map[*weightFile]*checkpoint.StoredFile
}

func openStoredFolder(part string, src *checkpoint.Source) *storedFolder {
	f := &storedFolder{part: part, stored: map[*weightFile]*checkpoint.StoredFile{}}
	copies := map[string][]*weightFile{}
	for _, share := range src.Shares {
		for _, stored := range share.Files {
			file := storedWeightFile(stored, fileName(src, share, stored), share.Rank)
			f.stored[file], copies[file.name] = stored, append(copies[file.name], file)
			if isSafetensorsName(file.name) || indexName.MatchString(file.name) {
				f.files = append(f.files, file)
			}
		}
	}
	f.find = func(name string, rank int) *weightFile {
		if len(copies[name]) == 0 {
			return nil
		}
		own := slices.IndexFunc(copies[name], func(file *weightFile) bool { return file.rank == rank })
		return copies[name][max(own, 0)]
	}
	return f
}

func isSafetensorsName(name string) bool { return strings.EqualFold(path.Ext(name), ".safetensors") }

func storedWeightFile(stored *checkpoint.StoredFile, label string, rank int) *weightFile {
	open := func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		return stored.Open(ctx, offset, length), nil
	}
	return &weightFile{name: stored.Name(), label: label, rank: rank, size: stored.Size(), open: open}
}

// A fileChoice says what to make of the files of a storedFolder, given as "PART/FILE/".
// The zero value does without none that has an error, and wants none that is passed over.
type fileChoice struct {
	canDoWithout func(file string, err error) bool
	isWanted     func(file string) bool
}

// arrays lists the tensors of all models in the folder, and tells what it passed over.
func (f *storedFolder) arrays(ctx context.Context, choice fileChoice) (arrays []array, notes []string, err error) {
	for _, set := range f.sets(ctx) {
		file := f.part + "/" + set.first.label + "/"
		if set.passedOverFor != nil && (choice.isWanted == nil || !choice.isWanted(file)) {
			notes = append(notes, fmt.Sprintf("passed over %s, which %s does not list", set.first.label, set.passedOverFor.label))
			continue
		}
		found, err := f.arraysOfSet(ctx, set)
		if err != nil && (choice.canDoWithout == nil || !choice.canDoWithout(file, err)) {
			return nil, nil, err
		}
		arrays, notes = append(arrays, found...), append(notes, set.notes...)
	}
	return arrays, notes, nil
}

func (f *storedFolder) arraysOfSet(ctx context.Context, set *weightSet) ([]array, error) {
	if errors.Is(set.err, safetensors.ErrFormat) {
		return nil, incompatible.Errorf("%w", set.err)
	} else if set.err != nil {
		return nil, set.err
	}
	// Whole tensors are read through the catalog, which fetches small ones together.
	catalogs := map[*weightFile]map[string]*tensor.Stored{}
	arrays := make([]array, len(set.weights))
	for i, w := range set.weights {
		file := w.pieces[0].file
		arrays[i] = array{
			names: arrayNames(f.part, file.label, w.Name), dtype: w.DType, shape: w.Shape, size: w.Size,
			file: file.label, metadata: file.header.Metadata, write: w.write,
		}
		if len(w.pieces) > 1 {
			continue
		}
		if catalogs[file] == nil {
			alone := &checkpoint.Source{Shares: []*checkpoint.Share{{Files: []*checkpoint.StoredFile{f.stored[file]}}}}
			catalog, err := catalogByName(ctx, alone)
			if err != nil {
				return nil, err
			}
			catalogs[file] = catalog
		}
		arrays[i].stored = catalogs[file][w.Name]
	}
	slices.SortFunc(arrays, func(a, b array) int { return strings.Compare(a.names[ownName], b.names[ownName]) })
	return arrays, nil
}

func catalogByName(ctx context.Context, src *checkpoint.Source) (map[string]*tensor.Stored, error) {
	catalog, err := tensor.Catalog(ctx, src)
	named := map[string]*tensor.Stored{}
	for _, t := range catalog {
		named[t.Name] = t
	}
	return named, err
}

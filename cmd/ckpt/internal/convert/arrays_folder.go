package convert

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
)

// A storedFolder is the weights in a part that holds plain files, such as a committed
// folder. The shards of one model may be spread over its ranks.
type storedFolder struct {
	weights.Folder
	part   string
	stored map[*weights.File]*checkpoint.StoredFile
}

func openStoredFolder(part string, src *checkpoint.Source) *storedFolder {
	f := &storedFolder{part: part, stored: map[*weights.File]*checkpoint.StoredFile{}}
	copies := map[string][]*weights.File{}
	for _, share := range src.Shares {
		for _, stored := range share.Files {
			file := storedWeightFile(stored, fileName(src, share, stored), share.Rank)
			f.stored[file], copies[file.Name] = stored, append(copies[file.Name], file)
			if weights.IsSafetensorsName(file.Name) || weights.IndexName.MatchString(file.Name) {
				f.Files = append(f.Files, file)
			}
		}
	}
	f.Find = func(name string, rank int) *weights.File {
		if len(copies[name]) == 0 {
			return nil
		}
		own := slices.IndexFunc(copies[name], func(file *weights.File) bool { return file.Rank == rank })
		return copies[name][max(own, 0)]
	}
	return f
}

func storedWeightFile(stored *checkpoint.StoredFile, label string, rank int) *weights.File {
	open := func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		return stored.Open(ctx, offset, length), nil
	}
	return &weights.File{Name: stored.Name(), Label: label, Rank: rank, Size: stored.Size(), Open: open}
}

// A fileChoice says what to make of the files of a storedFolder, given as "PART/FILE/".
// The zero value does without none that has an error, and wants none that is passed over.
type fileChoice struct {
	canDoWithout func(file string, err error) bool
	isWanted     func(file string) bool
}

// arrays lists the tensors of all models in the folder, and tells what it passed over.
func (f *storedFolder) arrays(ctx context.Context, choice fileChoice) (arrays []array, notes []string, err error) {
	for _, set := range f.Sets(ctx) {
		file := f.part + "/" + set.First.Label + "/"
		if set.PassedOverFor != nil && (choice.isWanted == nil || !choice.isWanted(file)) {
			notes = append(notes, fmt.Sprintf("passed over %s, which %s does not list", set.First.Label, set.PassedOverFor.Label))
			continue
		}
		found, err := f.arraysOfSet(ctx, set)
		if err != nil && (choice.canDoWithout == nil || !choice.canDoWithout(file, err)) {
			return nil, nil, err
		}
		arrays, notes = append(arrays, found...), append(notes, set.Notes...)
	}
	return arrays, notes, nil
}

func (f *storedFolder) arraysOfSet(ctx context.Context, set *weights.Set) ([]array, error) {
	if errors.Is(set.Err, safetensors.ErrFormat) {
		return nil, incompatible.Errorf("%w", set.Err)
	} else if set.Err != nil {
		return nil, set.Err
	}
	// Whole tensors are read through the catalog, which fetches small ones together.
	catalogs := map[*weights.File]map[string]*tensor.Stored{}
	arrays := make([]array, len(set.Weights))
	for i, w := range set.Weights {
		file := w.Pieces[0].File
		arrays[i] = array{
			names: arrayNames(f.part, file.Label, w.Name), dtype: w.DType, shape: w.Shape, size: w.Size,
			file: file.Label, metadata: file.Header.Metadata, write: w.Write,
		}
		if len(w.Pieces) > 1 {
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

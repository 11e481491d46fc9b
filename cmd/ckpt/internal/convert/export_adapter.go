package convert

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
)

const (
	// The names that PEFT looks for.
	adapterConfigFile  = "adapter_config.json"
	adapterWeightsFile = "adapter_model.safetensors"

	// adapterNamesFile, in pretrainedPart, holds a model's adapters.
	adapterNamesFile = "ckpt_adapter_names.json"
)

// adapters has, for each file of weights, PEFT's name of each tensor and the model's.
type adapters map[string]map[string]string

func readAdapters(ctx context.Context, file *checkpoint.StoredFile) (adapters, error) {
	var all adapters
	if err := readJSON(ctx, file, &all); err != nil {
		return nil, err
	}
	for name := range all {
		if !filepath.IsLocal(name) || path.Base(name) != adapterWeightsFile {
			return nil, fmt.Errorf("%s names the file %q", adapterNamesFile, name)
		}
	}
	if len(all) == 0 {
		return nil, errors.New(adapterNamesFile + " names no adapter")
	}
	return all, nil
}

// needed returns the model's names of all their tensors.
func (all adapters) needed() (names []string) {
	for _, adapter := range all {
		names = slices.AppendSeq(names, maps.Values(adapter))
	}
	return names
}

// asAdapter makes an adapter of all weights, under the names that they have.
func (m *model) asAdapter() {
	m.adapters = adapters{adapterWeightsFile: {}}
	for name := range m.weights {
		m.adapters[adapterWeightsFile][name] = name
	}
}

// addAdapters writes one file for each, since PEFT reads no shards. That of the top folder comes last.
func (e *FolderExport) addAdapters(m *model) error {
	files := slices.DeleteFunc(slices.Sorted(maps.Keys(m.adapters)), func(file string) bool { return file == adapterWeightsFile })
	if m.adapters[adapterWeightsFile] != nil {
		files = append(files, adapterWeightsFile)
	}
	for _, file := range files {
		var arrays []array
		for _, name := range slices.Sorted(maps.Keys(m.adapters[file])) {
			a := m.weights[m.adapters[file][name]]
			a.names[ownName] = name
			arrays = append(arrays, a)
		}
		adapter, err := layOutFile(arrays, ownName)
		if err != nil {
			return err
		}
		e.Tensors = append(e.Tensors, adapter.Tensors...)
		e.add(file, adapter.Size, adapter.Write)
	}
	return nil
}

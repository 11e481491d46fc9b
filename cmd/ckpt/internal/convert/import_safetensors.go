package convert

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ckpt/ckpt/internal/safetensors"
)

func (im *importer) addSafetensors(at location) error {
	return withFile(at.path, func(f *os.File, info os.FileInfo) error {
		entries, err := safetensors.ReadHeader(f, info.Size())
		if err != nil {
			return err
		}
		for _, entry := range entries {
			entry.Name = at.prefix + entry.Name
			copyData := func(w io.Writer, file io.ReaderAt) error {
				_, err := io.CopyN(w, io.NewSectionReader(file, entry.Offset, entry.Size), entry.Size)
				return err
			}
			if err := im.partFor(at).addTensor(inputTensor{entry, at.path, info, copyData}); err != nil {
				return err
			}
		}
		return nil
	})
}

// addIndex adds the shards that an index lists, and checks that each tensor is
// where the index says.
func (im *importer) addIndex(at location) error {
	return withFile(at.path, func(f *os.File, info os.FileInfo) error {
		shardOf, err := readIndex(f, info.Size())
		if err != nil {
			return err
		}
		for _, name := range slices.Sorted(maps.Keys(shardOf)) {
			if !filepath.IsLocal(shardOf[name]) {
				return fmt.Errorf("the shard %q is outside the index's directory", shardOf[name])
			}
			shard := at
			shard.path = filepath.Join(filepath.Dir(at.path), shardOf[name])
			if err := im.addFile(shard, safetensorsFormat); err != nil {
				return err
			}
			if im.partFor(at).origins[at.prefix+name] != shard.path {
				return fmt.Errorf("the tensor %q is not in %s, where the index puts it", name, shard.path)
			}
		}
		return nil
	})
}

// readIndex returns the file of each tensor of a sharded set.
func readIndex(r io.Reader, size int64) (map[string]string, error) {
	if size > safetensors.MaxHeaderBytes {
		return nil, fmt.Errorf("the index is larger than the limit of %d bytes", safetensors.MaxHeaderBytes)
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	text := transform.NewReader(r, unicode.BOMOverride(transform.Nop))
	if err := json.NewDecoder(text).Decode(&index); err != nil {
		return nil, fmt.Errorf("not a safetensors index: %w", err)
	}
	if len(index.WeightMap) == 0 {
		return nil, errors.New("the index has no weight_map")
	}
	return index.WeightMap, nil
}

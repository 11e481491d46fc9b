package importer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/paddle"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// infoSuffix ends the name of the file that names the records of a .pdiparams file.
const infoSuffix = ".pdiparams.info"

func (im *importer) addPaddleTensor(at location, file os.FileInfo, name string, t infile.Tensor) error {
	write := func(_ context.Context, w io.Writer) error {
		return withFile(at.path, func(f *os.File, _ os.FileInfo) error {
			if err := t.Copy(w, f); err != nil {
				return err
			}
			return checkUnchanged(f, file)
		})
	}
	entry := safetensors.Entry{Name: at.prefix + name, DType: t.DType, Shape: t.Shape, Size: t.Size()}
	return im.partFor(at).addTensor(inputTensor{entry, at.path, write})
}

func stem(path string) string {
	name := filepath.Base(path)
	return cmp.Or(strings.TrimSuffix(name, filepath.Ext(name)), name)
}

func (im *importer) addPickle(at location) error {
	if strings.EqualFold(filepath.Ext(at.path), ".pdopt") {
		at.part = cmp.Or(at.part, "optimizer")
	}
	return withFile(at.path, func(f *os.File, info os.FileInfo) error {
		dict, err := paddle.ReadStateDict(f, info.Size())
		if err != nil {
			return err
		}
		for _, t := range dict.Tensors {
			if err := im.addPaddleTensor(at, info, cmp.Or(t.Name, stem(at.path)), t); err != nil {
				return err
			}
		}
		for name, value := range dict.Values {
			if err := im.partFor(at).addValue(at.prefix+cmp.Or(name, stem(at.path)), value); err != nil {
				return err
			}
		}
		return nil
	})
}

func (im *importer) addRecords(at location) error {
	return withFile(at.path, func(f *os.File, info os.FileInfo) error {
		records, err := paddle.ReadRecords(f, info.Size())
		if err != nil {
			return err
		}
		names, err := im.nameRecords(at.path, len(records))
		if err != nil {
			return err
		}
		for i, record := range records {
			for _, t := range record {
				if err := im.addPaddleTensor(at, info, names[i]+t.Name, t); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func isCombinedName(name string) bool {
	return strings.EqualFold(filepath.Ext(name), ".pdiparams") || name == paddle.FleetParams || name == "__params__"
}

// nameRecords names the variables of a LoDTensor file, which does not store names.
func (im *importer) nameRecords(path string, count int) ([]string, error) {
	if names := im.opts.Names; names != nil {
		if im.namedFile != "" {
			return nil, fmt.Errorf("the names given already went to %s; they can serve only one LoDTensor file", im.namedFile)
		}
		if len(names) != count {
			return nil, fmt.Errorf("the file holds %d variables, but %d names were given", count, len(names))
		}
		im.namedFile = path
		return names, nil
	}

	base := filepath.Base(path)
	if !isCombinedName(base) && count == 1 {
		return []string{base}, nil
	}
	if !im.opts.ByPosition {
		names, err := readInfo(path + ".info")
		if err == nil && len(names) != count {
			err = fmt.Errorf("the file holds %d variables, but %s.info names %d; use --names or --by-position", count, base, len(names))
		}
		if !errors.Is(err, os.ErrNotExist) {
			return names, err
		}
	}

	names := make([]string, count)
	for i := range names {
		// Padding keeps the order when the names are sorted.
		names[i] = fmt.Sprintf("%s.%0*d", stem(path), len(strconv.Itoa(count-1)), i)
	}
	im.notef("%s stores no names, so its variables are numbered from %s; --names names them", path, names[0])
	return names, nil
}

func readInfo(path string) (names []string, err error) {
	err = withFile(path, func(f *os.File, info os.FileInfo) error {
		names, err = paddle.ReadNames(f, info.Size())
		return err
	})
	return names, err
}

func (im *importer) addStatus(path string) error {
	return withFile(path, func(f *os.File, _ os.FileInfo) error {
		status, err := paddle.ReadStatus(f)
		if err != nil {
			return err
		}
		if im.statusFile != "" && status.Epoch != im.Status.Epoch {
			return fmt.Errorf("its epoch_no is %d, but that of %s is %d; import checkpoints of one epoch",
				status.Epoch-1, im.statusFile, im.Status.Epoch-1)
		}
		maps.Copy(status.Labels, im.Status.Labels)
		im.Status, im.statusFile = status, cmp.Or(im.statusFile, path)
		return nil
	})
}

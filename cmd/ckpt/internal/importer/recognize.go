package importer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/paddle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
)

// A format is a kind of input file.
type format int

const (
	unknownFormat   format = iota
	companionFormat        // lies beside weights and holds none
	foreignFormat          // known, and not read
	weightsFormat          // safetensors, or an index of them
	recordsFormat
	pickleFormat
	torchFormat
	statusFormat
	dumpFormat
	pointerFormat // named like weights, but only Git LFS's pointer to them
)

var (
	extensions = map[string]format{
		".safetensors": weightsFormat,
		".pdiparams":   recordsFormat,
		".pdparams":    pickleFormat,
		".pdopt":       pickleFormat,
	}
	// companionSuffixes end the names of model programs, markers and documents.
	companionSuffixes = []string{
		"__model__", ".pdmodel", ".prototxt", ".flag", "_success", ".crc",
		".json", ".yaml", ".yml", ".txt", ".md", ".py", "license",
		".pbtxt", ".conf", ".cfg", ".ini", ".toml", ".log", ".sh", ".csv", ".tsv", ".jsonl", ".ipynb", ".html", ".jinja", ".model", ".md5", ".sha256",
	}
	// companionNames are whole names. Paddle Serving reloads a model when its time file is touched.
	companionNames = []string{"fluid_time_file", "fluid_time_stamp", "donefile", "success", "model", "readme", "notice", "version"}
)

// recognizeFormat goes by a file's contents where it can. Going by the name as well
// makes a damaged file an error, not something to pass over.
func recognizeFormat(path string) (format, error) {
	name := strings.ToLower(filepath.Base(path))
	_, isDump := paddle.ParseDumpName(name)
	switch {
	case isDump:
		return dumpFormat, nil
	case paddle.IsStatusFile(name):
		return statusFormat, nil
	case weights.IndexName.MatchString(name):
		return weightsFormat, nil
	case strings.HasSuffix(name, infoSuffix):
		return companionFormat, nil
	}

	head, err := readHead(path)
	switch {
	case err != nil:
		return unknownFormat, err
	case len(head) > 8 && head[8] == '{' && bytes.Equal(head[4:8], []byte{0, 0, 0, 0}) && !paddle.LooksLikeRecords(head):
		return weightsFormat, nil // a length below 4 GiB, then JSON
	case isWholeTorchFile(name, head):
		return torchFormat, nil
	case extensions[filepath.Ext(name)] == unknownFormat && describeForeign(name, head) != "":
		return foreignFormat, nil
	case pickle.Starts(head):
		return pickleFormat, nil
	case paddle.LooksLikeRecords(head) || name == paddle.FleetParams:
		return recordsFormat, nil
	case slices.Contains(companionNames, name) || slices.ContainsFunc(companionSuffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) }):
		return companionFormat, nil
	case weights.IsSafetensorsName(name):
		return weightsFormat, nil // whether it is needed, and so whether it matters, depends on the index
	case bytes.HasPrefix(head, []byte(weights.LfsPointer)) && extensions[filepath.Ext(name)] != unknownFormat:
		return pointerFormat, nil
	}
	return extensions[filepath.Ext(name)], nil
}

func readHead(path string) (head []byte, err error) {
	err = withFile(path, func(f *os.File, _ os.FileInfo) error {
		head, err = io.ReadAll(io.LimitReader(f, 512))
		return err
	})
	return head, err
}

// openRegular refuses a pipe, which would wait for its writer.
func openRegular(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: not a regular file", path)
	}
	return os.Open(path)
}

// withFile opens a regular file for read, and names the file in any error.
func withFile(path string, read func(*os.File, os.FileInfo) error) error {
	f, err := openRegular(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err == nil {
		err = read(f, info)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// explainUnknown says why a file is not read.
func explainUnknown(path string) error {
	head, err := readHead(path)
	foreign := describeForeign(strings.ToLower(filepath.Base(path)), head)
	switch {
	case err != nil:
		return err
	case len(head) == 0:
		err = errors.New("the file is empty")
	case bytes.HasPrefix(head, []byte(weights.LfsPointer)):
		err = weights.ErrLFSPointer
	case foreign != "":
		err = errors.New(foreign)
	default:
		err = errors.New("not safetensors, a file of torch.save, a LoDTensor file, a pickle of protocol 2 to 5 or a table dump")
	}
	return fmt.Errorf("%s: %w", path, err)
}

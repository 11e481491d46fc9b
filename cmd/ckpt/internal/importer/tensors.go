package importer

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
)

// An imported part is cut into files, which save in parallel. Each costs memory while it
// is written, so a larger model gets larger files and not more of them.
const (
	importFiles       = 6
	minImportFileSize = 256 << 20
	importFileTensors = 50_000
)

// An inputTensor is a tensor whose data is still in an input file.
type inputTensor struct {
	safetensors.Entry
	path  string
	write func(context.Context, io.Writer) error
}

// checkUnchanged is called after a file's data has been read.
func checkUnchanged(f *os.File, checked os.FileInfo) error {
	now, err := f.Stat()
	if err == nil && (!os.SameFile(now, checked) || now.Size() != checked.Size() || !now.ModTime().Equal(checked.ModTime())) {
		return errors.New("the file changed while it was being imported")
	}
	return err
}

// tensorFiles is a part that streams tensors from input files, in the form that a
// tensor.Scope loads.
type tensorFiles struct {
	tensors  []inputTensor
	origins  map[string]string // the path of each tensor, by name
	values   map[string]any    // what was pickled along with them
	metadata weights.MetadataByFile
	local    *localWeights
	files    []checkpoint.File
	isState  bool // of Python
}

func newTensorFiles() *tensorFiles {
	return &tensorFiles{origins: map[string]string{}, values: map[string]any{}, metadata: weights.MetadataByFile{}}
}

func (im *importer) partFor(at location) *tensorFiles {
	part := cmp.Or(at.part, "model")
	if im.tensors[part] == nil {
		im.tensors[part] = newTensorFiles()
	}
	return im.tensors[part]
}

func (p *tensorFiles) addTensor(t inputTensor) error {
	if other, ok := p.origins[t.Name]; ok {
		return fmt.Errorf("the tensor %q is also in %s; name just one of the files, or give one as PART=PATH", t.Name, other)
	}
	_, err := safetensors.SizeOf(t.DType, t.Shape)
	if err = cmp.Or(err, safetensors.CheckName(t.Name)); err != nil {
		return fmt.Errorf("tensor %q: %w", t.Name, err)
	}
	p.tensors, p.origins[t.Name] = append(p.tensors, t), t.path
	return nil
}

func (p *tensorFiles) addValue(name string, value any) error {
	if other, ok := p.values[name]; ok && !reflect.DeepEqual(other, value) {
		return fmt.Errorf("another file has a different %q; give one of the files as PART=PATH", name)
	}
	p.values[name] = value
	return nil
}

// layOut deals the tensors into files.
func (p *tensorFiles) layOut() error {
	slices.SortStableFunc(p.tensors, func(a, b inputTensor) int { return weights.WiderFirst(a.DType, b.DType) })
	metadata := p.metadata.Merge()
	var total int64
	for _, t := range p.tensors {
		total += t.Size
	}
	for rest := p.tensors; len(rest) > 0; {
		var entries []safetensors.Entry
		var size int64
		for len(entries) < min(len(rest), importFileTensors) && size < max(minImportFileSize, total/importFiles) {
			size += rest[len(entries)].Size
			entries = append(entries, rest[len(entries)].Entry)
		}
		header, err := safetensors.Header{Entries: entries, Metadata: metadata}.Encode(8)
		if err != nil {
			return err
		}
		tensors := rest[:len(entries)]
		p.files = append(p.files, checkpoint.File{
			Name:     "tensors.safetensors",
			SizeHint: int64(len(header)) + size,
			Write:    func(ctx context.Context, w io.Writer) error { return writeInput(ctx, w, header, tensors) },
			Scan:     func() health.Scanner { return finite.Safetensors(int64(len(header))+size, p.roleOf) },
		})
		rest = rest[len(entries):]
	}
	for i := 0; len(p.files) > 1 && i < len(p.files); i++ {
		p.files[i].Name = fmt.Sprintf("tensors-%05d-of-%05d.safetensors", i+1, len(p.files))
	}
	return nil
}

// roleOf goes by the top key in a Python state, which may hold anything.
func (p *tensorFiles) roleOf(name string) (string, health.Role) {
	if !p.isState {
		return name, finite.GuessRole("model", name)
	}
	key, _, _ := strings.Cut(name, ".")
	return name, finite.GuessRole(key, name)
}

func writeInput(ctx context.Context, w io.Writer, header []byte, tensors []inputTensor) error {
	out := bufio.NewWriterSize(w, 1<<20)
	_, err := out.Write(header)
	for i := 0; i < len(tensors) && err == nil; i++ {
		err = tensors[i].write(ctx, out)
	}
	return cmp.Or(err, out.Flush())
}

func (p *tensorFiles) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return &checkpoint.Snapshot{Kind: tensor.Kind, Files: p.files}, nil
}

func (p *tensorFiles) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.New("imported tensors load into a tensor.Scope")
}

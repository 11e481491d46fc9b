package importer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/torchfile"
)

const (
	// lightningExtras lies in Lightning's DCP folders, and holds all that is not sharded.
	lightningExtras = "meta.pt"
	mostUnknowns    = 20 // in a message
)

// A torchState is the Python state that PyTorch's files become.
type torchState struct {
	pystate.Dict
	// weights has the state_dicts among its values, with their names. Shards add to them.
	weights map[*pystate.Dict]map[any]bool
}

// localFile fails to be used once it is no longer the file that was checked.
func localFile(path string) (infile.File, error) {
	checked, err := os.Stat(path)
	if err != nil {
		return infile.File{}, err
	}
	return infile.File{Name: path, Size: checked.Size(), Use: func(use func(io.ReaderAt) error) error {
		f, err := openRegular(path)
		if err != nil {
			return err
		}
		defer f.Close()
		err = use(f)
		return cmp.Or(checkUnchanged(f, checked), err)
	}}, nil
}

func (im *importer) readTorchFile(ctx context.Context, path string) (*torchfile.Contents, error) {
	file, err := localFile(path)
	if err != nil {
		return nil, err
	}
	contents, err := im.torch.Read(ctx, file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return contents, nil
}

func (im *importer) addTorchFile(ctx context.Context, at location) error {
	contents, err := im.readTorchFile(ctx, at.path)
	if err != nil {
		return err
	}
	return im.addToState(at, contents)
}

func (im *importer) addDCP(ctx context.Context, at location) error {
	names, err := childNames(at.path)
	if err != nil {
		return err
	}
	metadata := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !torchfile.MetadataName.MatchString(name) })
	if len(metadata) == 0 {
		return fmt.Errorf("%s: the DCP checkpoint has no .metadata file; its save did not finish, or a copy left out hidden files", at.path)
	}
	if slices.Contains(metadata, ".metadata") {
		metadata = []string{".metadata"}
	}
	contents, err := im.torch.ReadDCP(ctx, metadata, func(name string) (infile.File, error) { return localFile(filepath.Join(at.path, name)) })
	if err != nil {
		return fmt.Errorf("%s: %w", at.path, err)
	}
	if slices.Contains(names, lightningExtras) {
		extras, err := im.readTorchFile(ctx, filepath.Join(at.path, lightningExtras))
		if err != nil {
			return err
		}
		if dict, ok := extras.Value.(*pystate.Dict); ok {
			state := contents.Value.(*pystate.Dict)
			state.Entries, contents.IsWeights = append(state.Entries, dict.Entries...), false
		}
		contents.Unknown = append(contents.Unknown, extras.Unknown...)
	}
	for _, name := range names {
		if name != lightningExtras && !strings.HasPrefix(name, ".") && !isDCPName(name) {
			im.notef("skipped %s: not part of the DCP checkpoint", filepath.Join(at.path, name))
		}
	}
	return im.addToState(at, contents)
}

// addToState puts contents under the key that was asked for, or where a load would look for it.
func (im *importer) addToState(at location, contents *torchfile.Contents) error {
	if err := im.leaveOut(at.path, contents); err != nil {
		return err
	}
	key := at.part
	dict, isDict := contents.Value.(*pystate.Dict)
	switch _, isOptimizer := pystate.ParameterGroups(dict); {
	case key != "":
	case contents.IsWeights:
		key = "model"
	case isOptimizer:
		key = "optimizer"
	case !isDict:
		key = stem(at.path)
	}
	if im.state == nil {
		im.state = &torchState{weights: map[*pystate.Dict]map[any]bool{}}
	}
	var err error
	if key == "" {
		err = im.state.add(dict.Entries...)
	} else if contents.IsWeights {
		err = im.state.addWeights(key, dict)
	} else {
		err = im.state.add(pystate.Entry{Key: key, Value: contents.Value})
	}
	if err != nil {
		return fmt.Errorf("%s: %w; name just one of the inputs, or give one as KEY=PATH", at.path, err)
	}
	return nil
}

// leaveOut fails unless the user has agreed to do without the unknown objects.
func (im *importer) leaveOut(path string, contents *torchfile.Contents) error {
	unknown := contents.Unknown
	switch {
	case len(unknown) == 0:
		return nil
	case contents.Value == nil:
		return fmt.Errorf("%s: %s, which only its own code can read; load it in Python, and save its state_dict()", path, unknown[0])
	case im.opts.SkipUnknown:
		for _, what := range unknown {
			im.notef("%s: left out: %s", path, what)
		}
		return nil
	case len(unknown) > mostUnknowns:
		unknown = append(slices.Clone(unknown[:mostUnknowns]), fmt.Sprintf("and %d more", len(unknown)-mostUnknowns))
	}
	return fmt.Errorf("%s holds %s that import does not know; --skip-unknown leaves out:\n  %s",
		path, english.Plural(len(contents.Unknown), "object", ""), strings.Join(unknown, "\n  "))
}

func (s *torchState) add(entries ...pystate.Entry) error {
	taken := map[any]bool{}
	for _, entry := range s.Entries {
		taken[entry.Key] = true
	}
	for _, entry := range entries {
		if taken[entry.Key] {
			return fmt.Errorf("another input also has the key %q", pystate.Path([]any{entry.Key}))
		}
	}
	s.Entries = append(s.Entries, entries...)
	return nil
}

func (s *torchState) addWeights(key string, more *pystate.Dict) error {
	weights, _ := s.Get(key).(*pystate.Dict)
	if s.weights[weights] == nil {
		weights = &pystate.Dict{Tag: more.Tag}
		if err := s.add(pystate.Entry{Key: key, Value: weights}); err != nil {
			return err
		}
		s.weights[weights] = map[any]bool{}
	}
	for _, entry := range more.Entries {
		if s.weights[weights][entry.Key] {
			return fmt.Errorf("another input also has the tensor %q", pystate.Path([]any{key, entry.Key}))
		}
		s.weights[weights][entry.Key] = true
		weights.Add(entry.Key, entry.Value)
	}
	return nil
}

// takePart moves the tensors of other formats into the state, so that one load finds them all.
func (s *torchState) takePart(name string, part *tensorFiles) error {
	weights := &pystate.Dict{}
	for _, t := range part.tensors {
		weights.Add(t.Name, &pystate.Tensor{Entry: t.Entry, Write: t.write})
	}
	part.tensors = nil
	if err := s.addWeights(name, weights); err != nil {
		return fmt.Errorf("%w; name just one of the inputs, or give one as KEY=PATH", err)
	}
	return nil
}

// stateParts returns the two parts of the state, and takes its step if it has one.
func (im *importer) stateParts() (tensors *tensorFiles, values checkpoint.Snapshotter, summary string, err error) {
	document, stored := pystate.Encode(&im.state.Dict)
	tensors = newTensorFiles()
	tensors.isState = true
	for _, t := range stored {
		err = errors.Join(err, tensors.addTensor(inputTensor{Entry: t.Entry, write: t.Write}))
	}
	for _, key := range []string{"iteration", "iter_num", "step", "global_step"} {
		if step, ok := im.state.Get(key).(int64); ok && step >= 0 {
			im.Status.Step = step
		}
	}
	keys := map[string]bool{}
	for _, entry := range im.state.Entries {
		keys[pystate.Path([]any{entry.Key})] = true
	}
	summary = fmt.Sprintf("a Python state with the keys %.200s", strings.Join(slices.Sorted(maps.Keys(keys)), ", "))
	return tensors, checkpoint.JSON((*json.RawMessage)(&document)), summary, cmp.Or(err, tensors.layOut())
}

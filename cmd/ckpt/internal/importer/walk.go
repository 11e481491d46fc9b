package importer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/paddle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
)

// addInput adds a file or directory that the user named.
func (im *importer) addInput(ctx context.Context, at location) error {
	info, err := os.Stat(at.path)
	if err != nil && strings.Contains(at.path, "://") {
		return fmt.Errorf("%s: inputs are local files; download it first", at.path)
	} else if err != nil {
		return err
	}
	if info.IsDir() {
		return im.addFolder(ctx, at)
	}
	kind, err := recognizeFormat(at.path)
	if err != nil {
		return err
	}
	if torchIndexName.MatchString(at.path) {
		return im.addTorchIndex(ctx, at)
	}
	if kind == unknownFormat || kind == companionFormat {
		if _, ok := sniffDump(at.path); ok {
			kind = dumpFormat
		} else if strings.EqualFold(filepath.Ext(at.path), ".txt") {
			im.notef("%s is not read as a table dump, since it does not start with a number", at.path)
			return nil
		}
	}
	if kind == weightsFormat {
		return im.addWeightFile(at, true)
	}
	return im.addFile(ctx, at, kind)
}

// addDir adds what a directory holds. parents are the directories above it.
func (im *importer) addDir(ctx context.Context, at location, parents []os.FileInfo) error {
	self, err := os.Stat(at.path)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(parents, func(parent os.FileInfo) bool { return os.SameFile(parent, self) }) {
		return fmt.Errorf("%s: a link leads back to a directory that contains it", at.path)
	}
	names, err := childNames(at.path)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, ".distcp") }) {
		im.foundTorch = append(im.foundTorch, torchInput{at, true})
		return nil
	}
	if what := describeForeignFolder(names); what != "" {
		im.notef("skipped %s: %s", at.path, what)
		return nil
	}
	dirs, files, err := im.listDir(ctx, at)
	if err != nil {
		return err
	}
	if err := checkComplete(at.path, files); err != nil {
		return err
	}
	if err := im.addFiles(ctx, files); err != nil {
		return err
	}
	for _, dir := range dirs {
		if err := im.addDir(ctx, dir, append(parents, self)); err != nil {
			return err
		}
	}
	return nil
}

// addFiles adds the files of one directory, and notes those of other kinds.
func (im *importer) addFiles(ctx context.Context, files []inputFile) error {
	// Paddle's separate format names files after variables, so beside one such
	// file, any that is not recognized may be a damaged variable.
	isStrict := slices.ContainsFunc(files, func(f inputFile) bool { return f.kind == recordsFormat && !isCombinedName(filepath.Base(f.path)) })
	for _, file := range files {
		if file.kind == torchFormat {
			im.foundTorch = append(im.foundTorch, torchInput{location: file.location})
			continue
		}
		if file.kind == foreignFormat || file.kind == unknownFormat && !isStrict {
			im.notef("skipped %v", explainUnknown(file.path))
			continue
		}
		err := im.addFile(ctx, file.location, file.kind)
		// Trainers pickle their arguments and generators beside the weights.
		if errors.Is(err, pickle.ErrForeignObject) && !strings.HasPrefix(strings.ToLower(filepath.Ext(file.path)), ".pd") {
			im.notef("skipped %v", err)
		} else if err != nil {
			return err
		} else if file.kind != companionFormat {
			im.weightFiles++
		}
	}
	return nil
}

type inputFile struct {
	location
	kind format
}

// listDir returns the visible children of a directory. Of Paddle's checkpoint
// directories it returns only the newest that is complete.
func (im *importer) listDir(ctx context.Context, at location) (dirs []location, files []inputFile, err error) {
	children, err := os.ReadDir(at.path)
	if err != nil {
		return nil, nil, err
	}
	newest, newestNumber := location{}, int64(-1)
	for _, child := range children {
		name := child.Name()
		if strings.HasPrefix(name, ".") {
			continue
		}
		here := location{path: filepath.Join(at.path, name), part: at.part, prefix: at.prefix}
		info, err := os.Stat(here.path)
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return nil, nil, err
		}
		number, complete, isCheckpoint := paddle.CheckpointNumber(name)
		switch {
		case !info.IsDir():
			kind, err := recognizeFormat(here.path)
			if err != nil {
				return nil, nil, err
			}
			files = append(files, inputFile{here, kind})
		case !isCheckpoint:
			here.prefix += name + "/"
			dirs = append(dirs, here)
		case complete && number > newestNumber:
			newest, newestNumber = here, number
		}
	}
	if newestNumber >= 0 {
		im.notef("%s is the newest checkpoint in its directory", newest.path)
		dirs = append(dirs, newest)
	}
	return dirs, files, nil
}

// checkComplete refuses a directory whose file names show that some are missing.
func checkComplete(dir string, files []inputFile) error {
	has := func(kind format) bool {
		return slices.ContainsFunc(files, func(f inputFile) bool { return f.kind == kind })
	}
	if _, _, ok := paddle.CheckpointNumber(filepath.Base(dir)); ok && !has(statusFormat) {
		return fmt.Errorf("%s: the checkpoint has no train status; to import its variables alone, name their file", dir)
	}
	var positions []int
	for _, file := range files {
		if name, ok := paddle.ParseDumpName(filepath.Base(file.path)); ok {
			positions = append(positions, name.Position)
		}
	}
	slices.Sort(positions)
	for want, position := range positions {
		if position > want {
			return fmt.Errorf("%s: shard %d of the table is missing; to import only some shards, name their files", dir, want)
		} else if position < want {
			return fmt.Errorf("%s: shard %d of the table is there twice", dir, position)
		}
	}
	return nil
}

func (im *importer) addFile(ctx context.Context, at location, kind format) error {
	at.path = filepath.Clean(at.path)
	if im.seen[at] { // as when a file is given along with its folder
		return nil
	}
	im.seen[at] = true

	switch kind {
	case companionFormat:
		if !strings.HasSuffix(at.path, infoSuffix) {
			im.notef("skipped %s: not a file of weights", at.path)
		}
		return nil
	case weightsFormat:
		return im.addWeightFile(at, false)
	case recordsFormat:
		return im.addRecords(at)
	case pickleFormat:
		return im.addPickle(at)
	case torchFormat:
		return im.addTorchFile(ctx, at)
	case statusFormat:
		return im.addStatus(at.path)
	case dumpFormat:
		return im.addDump(at)
	}
	return explainUnknown(at.path)
}

package importer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/torchfile"
	"github.com/ckpt/ckpt/trainstatus"
)

// Options supplies what the input files do not say.
type Options struct {
	// Names names the records of the one combined LoDTensor file, in order.
	Names []string
	// ByPosition numbers the records of a combined file even if it has an info file.
	ByPosition bool
	// Tables describes the rows of text dumps.
	Tables TableOptions
	// SkipUnknown leaves out the objects of PyTorch's files that are not known, with a note for each.
	SkipUnknown bool
}

// An Import is input that has been checked in full and is ready to be saved.
// Tensor data stays in the input files until then; tables are held in memory.
type Import struct {
	Status trainstatus.Status
	Parts  []checkpoint.Part
	// Contents describes each part, by name.
	Contents map[string]string
	// Notes tells of files that were passed over and of what was assumed.
	Notes []string

	torch *torchfile.Reader
}

// Close frees what the parts need to be saved.
func (im *Import) Close() error { return im.torch.Close() }

// Read recognizes and checks local files and directories. It touches no
// store, so bad input neither commits a checkpoint nor fences a running writer.
//
// An input written as PART=PATH goes into that part. Otherwise tensors go into
// "model", those of a .pdopt file into "optimizer", and each table into its own.
// With any file of PyTorch, all tensors go into one Python state, and PART is a key of it.
func Read(ctx context.Context, inputs []string, opts Options) (_ *Import, err error) {
	if err := opts.Tables.Validate(); err != nil {
		return nil, err
	}
	im := &importer{
		Import:  Import{Contents: map[string]string{}, torch: new(torchfile.Reader)},
		opts:    opts,
		tensors: map[string]*tensorFiles{},
		dumps:   map[string][]dumpFile{},
		seen:    map[location]bool{},
	}
	defer func() {
		if err != nil {
			_ = im.Close() // nothing in it is needed
		}
	}()
	for _, input := range inputs {
		if err := im.addInput(ctx, parseInput(input)); err != nil {
			return nil, err
		}
	}
	if opts.Names != nil && im.namedFile == "" {
		return nil, errors.New("names were given, but no input is a LoDTensor file")
	}
	if err := im.checkTorchShards(); err != nil {
		return nil, err
	}
	if err := im.buildParts(ctx); err != nil {
		return nil, err
	}
	if len(im.Parts) == 0 {
		summary := strings.Join(inputs, ", ") + ": found no tensors and no tables"
		return nil, errors.New(strings.Join(append([]string{summary}, im.Notes...), "\n"))
	}
	return &im.Import, nil
}

// A location is an input file or directory, and where its contents go.
type location struct {
	path   string
	part   string // empty for the default
	prefix string // for tensor names: the folders below the directory that was given
}

func parseInput(input string) location {
	part, path, ok := strings.Cut(input, "=")
	if _, err := os.Lstat(input); err == nil || !ok || strings.Contains(part, "/") {
		return location{path: input}
	}
	return location{path: path, part: part}
}

type importer struct {
	Import
	opts    Options
	tensors map[string]*tensorFiles // by part
	dumps   map[string][]dumpFile   // by part
	seen    map[location]bool

	state       *torchState  // nil without a file of PyTorch
	foundTorch  []torchInput // in the folder that is being walked
	weightFiles int          // of other formats, so far

	namedFile  string // the file that opts.Names went to
	statusFile string // the first train status
}

func (im *importer) notef(format string, args ...any) {
	im.Notes = append(im.Notes, fmt.Sprintf(format, args...))
}

func (im *importer) buildParts(ctx context.Context) error {
	var err error
	add := func(name string, state checkpoint.Snapshotter, contents string) {
		err = cmp.Or(err, im.checkPartName(name))
		im.Parts = append(im.Parts, checkpoint.Part{Name: name, State: state})
		im.Contents[name] = contents
	}
	for _, name := range slices.Sorted(maps.Keys(im.tensors)) {
		files := im.tensors[name]
		if err := im.addWeightSets(ctx, files); err != nil {
			return err
		}
		tables, tableErr := files.takeTables(ctx)
		if tableErr != nil {
			return tableErr
		}
		for _, name := range slices.Sorted(maps.Keys(tables)) {
			add(name, tables[name], tables[name].summary)
		}
		if len(files.tensors) > 0 && im.state != nil {
			if err := im.state.takePart(name, files); err != nil {
				return err
			}
		} else if len(files.tensors) > 0 {
			if err := files.layOut(); err != nil {
				return fmt.Errorf("part %s: %w", name, err)
			}
			add(name, files, english.Plural(len(files.tensors), "tensor", ""))
		}
		if len(files.values) > 0 {
			add(name+"-values", checkpoint.JSON(&files.values), english.Plural(len(files.values), "value", "")+" in JSON")
		}
	}
	if im.state != nil {
		tensors, values, summary, err := im.stateParts()
		if err != nil {
			return err
		}
		add(pystate.ValuesPart, values, summary)
		add(pystate.TensorsPart, tensors, english.Plural(len(tensors.tensors), "tensor", ""))
	}
	for _, name := range slices.Sorted(maps.Keys(im.dumps)) {
		table, err := im.readTable(ctx, im.dumps[name])
		if err != nil {
			return err
		}
		add(name, table, table.summary)
	}
	return err
}

var partName = regexp.MustCompile(`^[\w-][\w.-]{0,99}$`)

// checkPartName applies the rules of checkpoint.Part, which a save would apply
// only after a number has been claimed.
func (im *importer) checkPartName(name string) error {
	if !partName.MatchString(name) || strings.EqualFold(name, "manifest.json") {
		return fmt.Errorf("invalid part name %q: use up to 100 letters, digits, '_', '-' and '.', with no '.' first", name)
	}
	if slices.ContainsFunc(im.Parts, func(p checkpoint.Part) bool { return strings.EqualFold(p.Name, name) }) {
		return fmt.Errorf("the part %q would hold two kinds of state; give one of them as PART=PATH", name)
	}
	return nil
}

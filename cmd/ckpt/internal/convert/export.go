package convert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// stagePrefix starts the name under which an export is written, before it is renamed.
const stagePrefix = ".ckpt-export-"

// ExportOptions selects tensors. The zero value selects all.
//
// In a pattern, * stands for any text and ? for any character. A pattern is tried
// against a tensor's own name, PART/NAME, PART/FILE/NAME and its paths in a Python state.
// A file that the index beside it does not list is taken only for a Match that starts
// with PART/FILE/.
type ExportOptions struct {
	Parts          []string
	Match, Exclude []string
	Blend          Blend
}

// An Export is a safetensors file that is laid out and not yet written.
type Export struct {
	// Tensors are those of the file, in its order.
	Tensors []safetensors.Entry
	Size    int64
	// Notes tells of files and tensors that were passed over.
	Notes []string

	header []byte
	arrays []array
}

// PlanExport selects tensors and tables of a checkpoint, reading only headers.
//
// Tensors keep their own names unless two are alike; then all are qualified. A
// sparse table becomes PART.keys and PART.rows, and a dense one PART.w and so on.
func PlanExport(ctx context.Context, c *checkpoint.Checkpoint, opts ExportOptions) (*Export, error) {
	arrays, notes, err := selectArrays(ctx, c, opts)
	if err != nil {
		return nil, err
	}
	position := uniqueName(arrays, ownName)
	named := byName(arrays, position)
	blendNotes, err := opts.Blend.apply(c, named, func(other *checkpoint.Checkpoint) (map[string]array, error) {
		arrays, _, err := selectArrays(ctx, other, opts)
		if err != nil {
			return nil, fmt.Errorf("checkpoint %d: %w", other.Info.Number, err)
		}
		return byName(arrays, max(position, uniqueName(arrays, ownName))), nil
	})
	if err != nil {
		return nil, err
	}
	for i, a := range arrays {
		arrays[i] = named[a.names[position]]
	}
	e, err := layOutFile(arrays, position)
	if err != nil {
		return nil, err
	}
	e.Notes = append(notes, blendNotes...)
	return e, nil
}

// layOutFile gives each array the name at that position in its names.
func layOutFile(arrays []array, position int) (e *Export, err error) {
	slices.SortStableFunc(arrays, func(a, b array) int { return weights.WiderFirst(a.dtype, b.dtype) })
	e = &Export{arrays: arrays}
	sources := weights.MetadataByFile{}
	for _, a := range arrays {
		if err := safetensors.CheckName(a.names[position]); err != nil {
			return nil, err
		}
		e.Tensors = append(e.Tensors, a.entry(position))
		e.Size += a.size
		sources[strings.TrimSuffix(a.names[nameWithFile], "/"+a.names[ownName])] = a.metadata
	}
	metadata := sources.Merge()
	metadata["format"] = cmp.Or(metadata["format"], "pt") // Transformers looks for it
	e.header, err = safetensors.Header{Entries: e.Tensors, Metadata: metadata}.Encode(8)
	e.Size += int64(len(e.header))
	return e, err
}

func selectArrays(ctx context.Context, c *checkpoint.Checkpoint, opts ExportOptions) (all []array, notes []string, err error) {
	for _, part := range opts.Parts {
		if c.Source(part) == nil {
			return nil, nil, errNoPart(c, part)
		}
	}
	excluded := Matcher(opts.Exclude...)
	choice := fileChoice{
		canDoWithout: func(file string, err error) bool {
			return excluded(file) && (errors.Is(err, checkpoint.ErrIncompatible) || errors.Is(err, weights.ErrIncomplete))
		},
		isWanted: func(file string) bool {
			return slices.ContainsFunc(opts.Match, func(pattern string) bool { return strings.HasPrefix(pattern, file) })
		},
	}
	for _, part := range c.Parts() {
		if len(opts.Parts) == 0 || slices.Contains(opts.Parts, part) {
			arrays, partNotes, err := arraysOf(ctx, part, c.Source(part), choice)
			if err != nil {
				return nil, nil, fmt.Errorf("part %s: %w", part, err)
			}
			if part == pystate.TensorsPart && len(opts.Match)+len(opts.Exclude) > 0 {
				if err := addStatePaths(ctx, arrays, c.Source(pystate.ValuesPart)); err != nil {
					return nil, nil, fmt.Errorf("part %s: %w", pystate.ValuesPart, err)
				}
			}
			all, notes = append(all, arrays...), append(notes, partNotes...)
		}
	}
	if len(all) == 0 {
		return nil, nil, fmt.Errorf("checkpoint %d has no tensors, tables or safetensors files to export", c.Info.Number)
	}
	selected, tieNotes, err := opts.filter(all)
	return withoutBrokenTables(selected, all), append(notes, tieNotes...), err
}

// filter takes a tied tensor once, under the first of its names that is selected.
func (opts ExportOptions) filter(all []array) (selected []array, notes []string, _ error) {
	// A mistyped pattern would otherwise leave out tensors without a word.
	for _, pattern := range opts.Match {
		fits := Matcher(pattern)
		isFit := func(a array) bool { return a.isNamed(fits) }
		if !slices.ContainsFunc(all, func(a array) bool { return slices.ContainsFunc(a.underEachPath(), isFit) }) {
			return nil, nil, fmt.Errorf("no tensor matches %q; names look like %q", pattern, all[0].names[nameWithPart])
		}
	}
	matches, excluded := Matcher(opts.Match...), Matcher(opts.Exclude...)
	isLeftOut := func(a array) bool { return len(opts.Match) > 0 && !a.isNamed(matches) || a.isNamed(excluded) }
	for _, a := range all {
		wanted := slices.DeleteFunc(a.underEachPath(), isLeftOut)
		if len(wanted) == 0 {
			continue
		}
		selected = append(selected, wanted[0])
		for _, tied := range wanted[1:] {
			notes = append(notes, fmt.Sprintf("%s is written once, and is also %s", wanted[0].names[ownName], tied.names[ownName]))
		}
	}
	if len(selected) == 0 {
		return nil, nil, errors.New("every tensor is excluded")
	}
	return selected, notes, nil
}

func errNoPart(c *checkpoint.Checkpoint, part string) error {
	return fmt.Errorf("checkpoint %d has no part %q, only %q", c.Info.Number, part, c.Parts())
}

func (a array) isNamed(fits func(string) bool) bool {
	return slices.ContainsFunc(a.names[:], fits) || a.statePath != "" && slices.ContainsFunc([]string{a.statePath, pystate.TensorsPart + "/" + a.statePath}, fits)
}

// Matcher returns a test for whether a name fits any of the patterns.
func Matcher(patterns ...string) func(string) bool {
	wildcards := strings.NewReplacer(`\\`, `\\`, `\*`, ".*", `\?`, ".")
	var choices []string
	for _, pattern := range patterns {
		choices = append(choices, wildcards.Replace(regexp.QuoteMeta(strings.ToValidUTF8(pattern, "?"))))
	}
	expression := regexp.MustCompile("(?s)^(?:" + strings.Join(choices, "|") + ")$")
	return func(name string) bool { return len(patterns) > 0 && expression.MatchString(name) }
}

// Write streams the file, verifying what it reads.
func (e *Export) Write(ctx context.Context, w io.Writer) error {
	if _, err := w.Write(e.header); err != nil {
		return err
	}
	return writeArrays(ctx, w, e.arrays)
}

// Create writes the file so that it appears whole or not at all. If the name is
// taken, it fails with fs.ErrExist.
func (e *Export) Create(ctx context.Context, fsys fs.FS, name string) error {
	if exists, err := fs.Exists(ctx, fsys, name); exists || err != nil {
		return cmp.Or(err, fs.ErrExist)
	}
	if _, ok := fsys.(fs.DirFS); ok {
		return e.Replace(ctx, fsys, name)
	}
	return e.create(ctx, fsys, name)
}

// Replace is like Create, but takes the place of an existing file in one step.
// An object store cannot do that, so there it is the same as Create.
func (e *Export) Replace(ctx context.Context, fsys fs.FS, name string) error {
	dirs, ok := fsys.(fs.DirFS)
	if !ok {
		return e.Create(ctx, fsys, name)
	}
	stage := path.Join(path.Dir(name), stagePrefix+uuid.NewString())
	err := e.create(ctx, fsys, stage)
	if err != nil {
		return err
	}
	if err = dirs.Rename(ctx, stage, name); err != nil {
		return errors.Join(err, fsys.Remove(context.WithoutCancel(ctx), stage))
	}
	return nil
}

func (e *Export) create(ctx context.Context, fsys fs.FS, name string) error {
	return fsys.Create(ctx, name, e.Size, func(w io.Writer) error { return e.Write(ctx, w) })
}

// withoutBrokenTables takes its description from a table of which only some arrays are left,
// so that those import as plain tensors.
func withoutBrokenTables(selected, all []array) []array {
	missing := map[string]int{}
	for _, a := range all {
		missing[a.table]++
	}
	for _, a := range selected {
		missing[a.table]--
	}
	for i, a := range selected {
		if a.table != "" && missing[a.table] > 0 {
			selected[i].metadata = nil
		}
	}
	return selected
}

package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/safetensors"
)

func (a *app) exportCommand() *cobra.Command {
	var selector checkpoint.Selector
	var chosen choice
	var dtype string
	var force, pretrained bool
	var folder convert.FolderOptions
	var options convert.ExportOptions
	cmd := &cobra.Command{
		Use:   "export ROOT OUT",
		Short: "Write a checkpoint as one safetensors file, or as a folder for from_pretrained",
		Long: `Write a checkpoint's tensors and tables, merged over ranks and deltas, to one
safetensors file, whole or not at all. OUT is a path or URL. Safetensors files
inside a committed folder count too; beside an index, only as it lists them.

A sparse table becomes PART.keys and PART.rows. Tensors keep their own names unless
two are alike; then all become PART/NAME, or else PART/FILE/NAME. A pattern may fit
any of these forms; in it, * is any text and ? is any character.

With --pretrained, OUT is a new folder for from_pretrained. It gets one model's
weights, in shards with an index, and its configuration and tokenizer files. Of a
model with PEFT adapters, it gets the adapters.

--average writes the mean of several checkpoints, summed in a wider type, and
--dtype another float type. Integers come from the newest checkpoint.

A mean is rounded once, to the nearest, and its checkpoints must agree on each
tensor's name, type and shape. The exit code is 3 if last=K finds fewer than K. A
finite value that is too large for --dtype fails the export.

A pattern may also fit a tensor's path in a Python state, and a --match that fits
nothing is an error. FILE starts with rank-N/ if several ranks committed folders. To
take a file that an index passes over, give --match 'files/NAME.safetensors/*'. A
sparse table's keys are in hash order. The metadata holds each table's settings, and
the format "pt" unless the checkpoint names another.

--pretrained does not go with --part, --match, --exclude or --force. From a committed
folder it copies the .json, .txt, .model, .jinja, .py, .tiktoken, .spm and .codes
files, except trainer_state.json. Tied tensors are written under each of their names.
With --average the configuration is the newest checkpoint's, and --dtype also sets the
type in config.json. It warns if there is no config.json, and fails if a tensor is
missing, was pickled, or differs between ranks.

PEFT adapters come from a committed folder with no whole model, or from a state whose
Saver got the PEFT model as pretrained=. Each adapter but "default" gets a subfolder.
That Saver refuses adapters whose weights PEFT computes as it saves, such as P-tuning,
and when it opens, PEFT may ask the Hub whether the vocabulary has grown.

On an object store the folder cannot appear all at once, so the file that
from_pretrained looks for is written last. After a SIGKILL, delete OUT and export
again.`,
		Example: `  ckpt export runs/exp1 model.safetensors --part model
  ckpt export runs/exp1 encoder.safetensors --number 42 --match 'encoder.*' --exclude '*.bias'
  ckpt export runs/exp1 best/ --number best=loss:min --pretrained --shard-size 2GB
  ckpt export runs/exp1 mean/ --pretrained --average last=5 --dtype bfloat16`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkExportFlags(cmd.Flags(), pretrained); err != nil {
				return err
			}
			if cmd.Flags().Changed("number") {
				chosen = only(selector)
			}
			folder.Blend.DType, options.Blend.DType = dtype, dtype
			if pretrained {
				return a.exportFolder(cmd.Context(), args[0], chosen, folder, args[1])
			}
			return a.exportFile(cmd.Context(), args[0], chosen, options, args[1], force)
		},
	}
	addNumberFlag(cmd.Flags(), &selector, "export checkpoint `N` instead of the newest that has not diverged")
	cmd.Flags().Func("average", "export the mean of the checkpoints `N,N,...`, or of the newest K sound ones with last=K", chosen.setAverage)
	cmd.Flags().Func("dtype", "convert floats to `TYPE`: float16, bfloat16, float32 or float64", func(text string) (err error) {
		dtype, err = convert.ParseFloatType(text)
		return err
	})
	cmd.MarkFlagsMutuallyExclusive("number", "average")
	cmd.Flags().StringSliceVar(&options.Parts, "part", nil, "export only this `PART`; may be repeated")
	cmd.Flags().StringArrayVar(&options.Match, "match", nil, "export only tensors that fit this `PATTERN`; may be repeated")
	cmd.Flags().StringArrayVar(&options.Exclude, "exclude", nil, "leave out tensors that fit this `PATTERN`; may be repeated")
	cmd.Flags().BoolVar(&force, "force", false, "replace OUT if it exists")
	cmd.Flags().BoolVar(&pretrained, "pretrained", false, "write a folder that from_pretrained opens")
	cmd.Flags().StringVar(&folder.Model, "model", "", "with --pretrained, the model's `PATH` in a Python state (default model) or a committed folder (default .)")
	cmd.Flags().Func("shard-size", "with --pretrained, start a new file after `SIZE` of tensors (default 5GB)", func(text string) error {
		bytes, err := humanize.ParseBytes(text)
		if err != nil || bytes == 0 || bytes > math.MaxInt64 {
			return errors.New("write a size such as 500MB or 2GiB")
		}
		folder.ShardSize = int64(bytes)
		return nil
	})
	return cmd
}

func checkExportFlags(flags *pflag.FlagSet, pretrained bool) error {
	if pretrained && slices.ContainsFunc([]string{"part", "match", "exclude", "force"}, flags.Changed) {
		return usagef("--pretrained writes a whole model to a new folder; leave out --part, --match, --exclude and --force")
	}
	if !pretrained && slices.ContainsFunc([]string{"model", "shard-size"}, flags.Changed) {
		return usagef("--model and --shard-size need --pretrained")
	}
	return nil
}

func (a *app) exportFile(ctx context.Context, root string, chosen choice, options convert.ExportOptions, file string, force bool) error {
	out, name, err := a.openFolderOf(ctx, file)
	if err != nil {
		return err
	}
	return a.readChoice(ctx, root, chosen, func(c *checkpoint.Checkpoint, others []*checkpoint.Checkpoint) error {
		options.Blend.With = others
		export, err := convert.PlanExport(ctx, c, options)
		if err != nil {
			return err
		}
		write := export.Create
		if force {
			write = export.Replace
		}
		if err := write(ctx, out, name); errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s already exists in %s; --force replaces a file, except on an object store", name, out)
		} else if err != nil {
			return err
		}
		a.printNotes(export.Notes)
		return a.reportExport(c.Info, others, export.Tensors, export.Size, strings.TrimSuffix(out.String(), "/")+"/"+name)
	})
}

func (a *app) exportFolder(ctx context.Context, root string, chosen choice, options convert.FolderOptions, folder string) error {
	out, name, err := a.openFolderOf(ctx, trailingSlashes.ReplaceAllString(folder, "$1$2"))
	if err != nil {
		return err
	}
	return a.readChoice(ctx, root, chosen, func(c *checkpoint.Checkpoint, others []*checkpoint.Checkpoint) error {
		options.Blend.With = others
		export, err := convert.PlanFolderExport(ctx, c, options)
		if err != nil {
			return err
		}
		if err := export.Create(ctx, out, name); errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s already exists in %s; export to a new or empty folder", name, out)
		} else if err != nil {
			return err
		}
		if !export.HasConfig {
			a.logger().Warn("no config.json was saved, so from_pretrained will need config=; a Python Saver stores one if it is given pretrained=")
		}
		a.printNotes(export.Notes)
		return a.reportExport(c.Info, others, export.Tensors, export.Size, strings.TrimSuffix(out.String(), "/")+"/"+name)
	})
}

// trailingSlashes end a path, or come before a URL's query.
var trailingSlashes = regexp.MustCompile(`^([^?]*?)/*(\?.*)?$`)

// openFolderOf returns the folder of a file's path or URL, and the name within it.
func (a *app) openFolderOf(ctx context.Context, file string) (fs.FS, string, error) {
	folder, name := path.Split(file)
	if strings.Contains(file, "://") {
		u, err := url.Parse(file)
		if err != nil {
			return nil, "", usagef("OUT is not a valid URL")
		}
		u.Path, name = path.Split(u.Path)
		folder = u.String()
	} else if folder == "" {
		folder = "."
	}
	if name == "" || name == "." || name == ".." {
		return nil, "", usagef("OUT must end in a name, such as model.safetensors")
	}
	store, err := a.open(ctx, folder)
	return store.FS, name, err
}

func (a *app) reportExport(info checkpoint.Info, others []*checkpoint.Checkpoint, tensors []safetensors.Entry, bytes int64, path string) error {
	type exported struct {
		Name  string  `json:"name"`
		DType string  `json:"dtype"`
		Shape []int64 `json:"shape"`
	}
	result := struct {
		Number   int64      `json:"number"`
		Step     int64      `json:"step"`
		Averaged []int64    `json:"averaged,omitempty"`
		Path     string     `json:"path"`
		Bytes    int64      `json:"bytes"`
		Tensors  []exported `json:"tensors"`
	}{Number: info.Number, Step: info.Status.Step, Path: path, Bytes: bytes}
	for _, t := range tensors {
		result.Tensors = append(result.Tensors, exported{t.Name, t.DType, append([]int64{}, t.Shape...)})
	}
	what := fmt.Sprintf("checkpoint %d", info.Number)
	if len(others) > 0 {
		for _, c := range others {
			result.Averaged = append(result.Averaged, c.Info.Number)
		}
		result.Averaged = append(result.Averaged, info.Number)
		what = "the mean of checkpoints " + strings.ReplaceAll(strings.Trim(fmt.Sprint(result.Averaged), "[]"), " ", ", ")
	}
	return a.report(result, func(t *table) {
		t.linef("exported %s of %s (step %d, %s) to %s", english.Plural(len(tensors), "tensor", ""), what, info.Status.Step, size(bytes), path)
	})
}

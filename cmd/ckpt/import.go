package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

func (a *app) importCommand() *cobra.Command {
	var status trainstatus.Status
	var options checkpoint.Options
	var importOptions importer.Options
	cmd := &cobra.Command{
		Use:   "import ROOT PATH...",
		Short: "Make a checkpoint from PyTorch, safetensors or Paddle files",
		Long: `Make the next checkpoint from local files and folders, recognizing their formats:
files of torch.save, such as Lightning's .ckpt and pytorch_model.bin; folders of
torch.distributed.checkpoint; safetensors, also sharded with an index; Paddle's
LoDTensor files, .pdparams and .pdopt pickles, checkpoint folders and
parameter-server text dumps.

PyTorch's files become a Python state with the same keys, or with the key "model"
for a bare state_dict. Write KEY=PATH to put a file under a key of your own.

Other tensors go into the part "model", those of a .pdopt file into "optimizer",
and each table into a part of its own. Write PART=PATH to choose the part.

Nothing in a pickle is executed. All input is checked before ROOT is touched; only
then is any other writer of ROOT fenced.

Folders are read to any depth, without hidden files, and tensors in a subfolder get
its path before their names. Beside separate LoDTensor files an unrecognized file is
an error, since it may be a damaged variable.

PyTorch: a folder's files of torch.save are passed over if it also holds weights in
another format. pytorch_model*.bin or adapter_model.bin become "model", and each other
file beside them goes under its own name. If a folder holds several checkpoints, name
one. Safetensors and Paddle tensors in the same command join the state under the name
of their part. Zip checksums are checked, and DCP's pieces must fill each tensor. The
known objects are:

  PyTorch   dense and sparse COO tensors, parameters, dtype, device, Size
  NumPy     arrays, scalars and dtypes of numbers and booleans
  Python    numbers, text, bytes, lists, tuples, sets, dicts, OrderedDict,
            defaultdict, Counter, deque, range, PosixPath, timedelta
  As dicts  argparse.Namespace, SimpleNamespace, Lightning's AttributeDict

With --skip-unknown, any other object in a list becomes None, so that the rest keep
their places.

Safetensors: to take a file that an index passes over, name it. Metadata is kept, and
a key on which files disagree becomes FILE/KEY.

Paddle: pickle protocols 2 to 5 are read, but no big-endian, object or string arrays.
Arrays in @@.N slices are joined, and column-major ones become row-major. A separate
LoDTensor file gives its tensor its name. --names goes by the order of the records,
which Paddle sorts by name. Of several __paddle_checkpoint__.N the newest complete one
is taken, and each field of its status also becomes a label paddle.FIELD.

Dumps: in a folder, the files must be named part-SERVER-SHARD or part-SERVER. The
flags apply to every dump of the command, and a table loads only into one with the
same dim and rules. If a key repeats, its last row wins. Import refuses weights and
counters that are not finite, a last line with no line end, an unfinished gzip file, a
gap in the shard numbers, and a dense shard with fewer lines than the next. CtrDymf
dumps from mid-2022, which have extra columns, are not supported.`,
		Example: `  ckpt import runs/exp1 last.ckpt
  ckpt import runs/exp1 model.safetensors.index.json
  ckpt import runs/exp1 net.pdparams net.pdopt --step 12000
  ckpt import runs/ctr users=dump/000 dense=dump/001`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := errors.Join(checkKeep(options.Keep), importOptions.Tables.Validate()); err != nil {
				return usageError{err}
			}
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			input, err := importer.Read(cmd.Context(), args[1:], importOptions)
			if err != nil {
				return err
			}
			defer input.Close()
			a.printNotes(input.Notes)
			if !cmd.Flags().Changed("step") {
				status.Step = input.Status.Step
			}
			if !cmd.Flags().Changed("epoch") {
				status.Epoch = input.Status.Epoch
			}
			given := maps.Clone(status.Labels)
			maps.Copy(status.Labels, input.Status.Labels)
			maps.Copy(status.Labels, given)

			info, err := saveOnce(cmd.Context(), store, options, status, input.Parts...)
			if err != nil {
				return err
			}
			return a.reportImport(info, input)
		},
	}
	addImportFlags(cmd.Flags(), &importOptions)
	cmd.MarkFlagsMutuallyExclusive("names", "by-position")
	addStatusFlags(cmd.Flags(), &status)
	addWriteFlags(cmd.Flags(), &options)
	return cmd
}

func (a *app) printNotes(notes []string) {
	for _, note := range notes {
		fmt.Fprintln(a.stderr, "note:", printable(note))
	}
}

func addImportFlags(flags *pflag.FlagSet, options *importer.Options) {
	flags.Func("names", "the variables of a combined LoDTensor file, in its order, as `A,B,...` or @FILE", func(text string) error {
		if path, ok := strings.CutPrefix(text, "@"); ok {
			data, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			text, _, err = transform.String(unicode.BOMOverride(transform.Nop), string(data))
			if err != nil {
				return err
			}
		}
		options.Names = append(options.Names, strings.Fields(strings.ReplaceAll(text, ",", " "))...)
		if len(options.Names) == 0 {
			return errors.New("it holds no names")
		}
		return nil
	})
	flags.BoolVar(&options.SkipUnknown, "skip-unknown", false, "leave out, and list, the objects in PyTorch's files that import does not know")
	flags.BoolVar(&options.ByPosition, "by-position", false, "number a combined file's variables, even if it has an info file")

	tables := &options.Tables
	addChoiceFlag(flags, &tables.Accessor, "accessor", "column `ORDER` of sparse dumps: ctr or dymf")
	addCountFlag(flags, &tables.Dim, "dim", 1, "embedding `LENGTH` of sparse dumps")
	addChoiceFlag(flags, &tables.WeightRule, "weight-rule", "`RULE` of a sparse row's weight: adagrad, std_adagrad, adam or naive")
	addChoiceFlag(flags, &tables.EmbeddingRule, "embedding-rule", "`RULE` of a sparse row's embedding")
	addChoiceFlag(flags, &tables.Optimizer, "optimizer", "`OPTIMIZER` of dense dumps: sgd, sum, summary, adam or adam_d2sum")
	flags.BoolVar(&tables.NegatedMoment, "negated-moment", false, "adam_d2sum dumps hold -m, as Paddle writes from 2023 on")
}

// addChoiceFlag takes a word in any letter case.
func addChoiceFlag[T ~string](flags *pflag.FlagSet, value *T, name, usage string) {
	flags.Func(name, usage, func(text string) error {
		*value = T(strings.ToLower(strings.TrimSpace(text)))
		return nil
	})
}

func (a *app) reportImport(info checkpoint.Info, input *importer.Import) error {
	result := struct {
		wire.Record
		Parts map[string]string `json:"parts"`
		Notes []string          `json:"notes,omitempty"`
	}{wire.NewRecord(info), input.Contents, input.Notes}
	return a.report(result, func(t *table) {
		t.linef("imported checkpoint %d (step %d, epoch %d, %s)", info.Number, info.Status.Step, info.Status.Epoch, size(info.Bytes))
		for _, part := range input.Parts {
			t.row("", part.Name, input.Contents[part.Name])
		}
	})
}

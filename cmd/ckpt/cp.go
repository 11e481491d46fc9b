package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) cpCommand() *cobra.Command {
	var selector checkpoint.Selector
	cmd := &cobra.Command{
		Use:   "cp SRC DST",
		Short: "Copy checkpoints between two stores",
		Long: `Copy the checkpoints of SRC that are newer than the newest that DST shares with it,
along with their bases, pins and annotations. Every byte is verified, and running it
again goes on where it stopped. If it copies any, it fences any other writer of DST.

To fork a run, copy one checkpoint to a new root. 'ckpt show' says where it came from.

It refuses to copy a checkpoint that is older than one which DST already has from SRC,
since a restart would go back to the copy. Without --number, it also refuses a DST that
has trained on by itself. If SRC has been rolled back, it warns, but does not roll DST back.

For a checkpoint that DST has already, it adds new annotations and missing pins, and
only checks that the files are there. 'ckpt verify DST' reads them.`,
		Example: `  ckpt cp runs/exp1 s3://bucket/exp1
  ckpt cp hdfs://namenode:8020/exp1 runs/exp1 --number 42`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			src, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			dst, err := a.open(cmd.Context(), args[1])
			if err != nil {
				return err
			}
			var numbers []int64
			if cmd.Flags().Changed("number") {
				number, err := src.Select(cmd.Context(), selector)
				if err == nil {
					number, err = resumable(cmd.Context(), src, number)
				}
				if err != nil {
					return err
				}
				numbers = append(numbers, number)
			}
			copied, err := src.CopyTo(cmd.Context(), dst.FS, numbers...)
			return errors.Join(err, a.reportCopies(copied))
		},
	}
	addNumberFlag(cmd.Flags(), &selector, "copy only checkpoint `N` and its bases")
	return cmd
}

func (a *app) reportCopies(copied []checkpoint.Copied) error {
	type copyRecord struct {
		wire.Record
		SourceNumber int64 `json:"source_number"`
		Existed      bool  `json:"existed"`
	}
	records := make([]copyRecord, len(copied))
	for i, c := range copied {
		records[i] = copyRecord{wire.NewRecord(c.To), c.From.Number, c.Existed}
	}
	return a.report(records, func(t *table) {
		for i, r := range records {
			if i == 0 {
				t.row("FROM", "TO", "STEP", "STORED", "ACTION")
			}
			action := "copied"
			if r.Existed {
				action = "already there"
			}
			t.row(r.SourceNumber, r.Number, r.Step, size(r.StoredBytes), action)
		}
	})
}

package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
	"github.com/ckpt/ckpt/fs"
)

func (a *app) exportCommand() *cobra.Command {
	var selector checkpoint.Selector
	var force bool
	var options convert.ExportOptions
	cmd := &cobra.Command{
		Use:   "export ROOT OUT",
		Short: "Write a checkpoint's tensors and tables to one safetensors file",
		Long: `Write a checkpoint's tensors and tables, merged over ranks and deltas, to one
safetensors file, whole or not at all. OUT is a path or URL. Safetensors files
inside a committed folder count too.

A sparse table becomes PART.keys and PART.rows. Tensors keep their own names unless
two are alike; then all become PART/NAME, or else PART/FILE/NAME. A pattern may fit
any of these forms; in it, * is any text and ? is any character.`,
		Example: `  ckpt export runs/exp1 model.safetensors --part model
  ckpt export runs/exp1 encoder.safetensors --number 42 --match 'encoder.*' --exclude '*.bias'`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			out, name, err := a.openFolderOf(ctx, args[1])
			if err != nil {
				return err
			}
			return a.readCheckpoint(ctx, args[0], selector, func(c *checkpoint.Checkpoint) error {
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
				return a.reportExport(c.Info, export, strings.TrimSuffix(out.String(), "/")+"/"+name)
			})
		},
	}
	addNumberFlag(cmd.Flags(), &selector, "export checkpoint `N` instead of the newest")
	cmd.Flags().StringSliceVar(&options.Parts, "part", nil, "export only this `PART`; may be repeated")
	cmd.Flags().StringArrayVar(&options.Match, "match", nil, "export only tensors that fit this `PATTERN`; may be repeated")
	cmd.Flags().StringArrayVar(&options.Exclude, "exclude", nil, "leave out tensors that fit this `PATTERN`; may be repeated")
	cmd.Flags().BoolVar(&force, "force", false, "replace OUT if it exists")
	return cmd
}

// readCheckpoint may call read again, so that must print nothing until it has read all.
func (a *app) readCheckpoint(ctx context.Context, root string, selector checkpoint.Selector, read func(*checkpoint.Checkpoint) error) error {
	store, err := a.open(ctx, root)
	if err != nil {
		return err
	}
	number, err := store.Select(ctx, selector)
	if err != nil {
		return err
	}
	return store.Read(ctx, number, read)
}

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
		return nil, "", usagef("OUT must name a file, such as model.safetensors")
	}
	store, err := a.open(ctx, folder)
	return store.FS, name, err
}

func (a *app) reportExport(info checkpoint.Info, export *convert.Export, path string) error {
	type exported struct {
		Name  string  `json:"name"`
		DType string  `json:"dtype"`
		Shape []int64 `json:"shape"`
	}
	result := struct {
		Number  int64      `json:"number"`
		Step    int64      `json:"step"`
		Path    string     `json:"path"`
		Bytes   int64      `json:"bytes"`
		Tensors []exported `json:"tensors"`
	}{Number: info.Number, Step: info.Status.Step, Path: path, Bytes: export.Size}
	for _, t := range export.Tensors {
		result.Tensors = append(result.Tensors, exported{t.Name, t.DType, append([]int64{}, t.Shape...)})
	}
	return a.report(result, func(t *table) {
		t.linef("exported %s of checkpoint %d (step %d, %s) to %s",
			english.Plural(len(export.Tensors), "tensor", ""), info.Number, info.Status.Step, size(export.Size), path)
	})
}

package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/retryhook"
)

// An app is one run of the program.
type app struct {
	stdout, stderr io.Writer
	openFS         func(ctx context.Context, root string) (_ fs.FS, closeFS func() error, _ error)
	json           bool
	// started is set once the command line has been accepted.
	started bool
	bar     progressBar
	closers []func() error
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "ckpt",
		Short: "Keep training progress safe",
		Long: `ckpt keeps numbered, atomically committed, checksummed checkpoints under a ROOT:
a local path, hdfs://host:port/path, or an s3://, gs:// or azblob:// URL.

Wherever a command takes a checkpoint's number, it also takes latest, healthy,
step=STEP and best=METRIC:min (or :max).

Exit codes: 0 done, 1 failed, 2 usage, 3 no checkpoint, 4 damage found,
5 fenced by a newer writer, 6 a run is stale or stuck, 7 a rehearsal is not exact,
8 training has diverged.

Control characters in names and labels are printed escaped.`,
		Example: `  ckpt commit runs/exp1 out/ --step 1000 --keep-last 3
  ckpt ls runs/exp1
  ckpt restore runs/exp1 resumed/`,
		Version:       programVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print the result as JSON")
	root.AddCommand(
		a.lsCommand(),
		a.showCommand(),
		a.verifyCommand(),
		a.pruneCommand(),
		a.rmCommand(), a.freeMemoryCommand(),
		a.rollbackCommand(),
		a.annotateCommand(),
		a.waitCommand(),
		a.statusCommand(),
		a.reportCommand(),
		a.pinCommand(),
		a.unpinCommand(),
		a.commitCommand(),
		a.restoreCommand(),
		a.cpCommand(),
		a.importCommand(),
		a.exportCommand(),
		a.diffCommand(),
		a.lookupCommand(),
		a.runCommand(),
		a.doneCommand(),
		a.rehearseCommand(),
		a.roleCommand(),
		a.serveCommand(),
		a.psCommand(),
		a.migrateCommand(),
		a.versionCommand(),
		a.agentCommand(),
	)
	for _, cmd := range commandsBelow(root) {
		run := cmd.RunE
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			a.started = true
			cmd.SetContext(retryhook.WithLogger(cmd.Context(), a.logger()))
			return run(cmd, args)
		}
	}
	return root
}

// commandsBelow lists the commands at every depth.
func commandsBelow(parent *cobra.Command) (all []*cobra.Command) {
	for _, cmd := range parent.Commands() {
		all = append(append(all, cmd), commandsBelow(cmd)...)
	}
	return all
}

// open returns the store at a path or URL, which stays open until the command ends.
func (a *app) open(ctx context.Context, root string) (checkpoint.Store, error) {
	fsys, closeFS, err := a.openFS(ctx, root)
	if errors.Is(err, fs.ErrInvalid) {
		return checkpoint.Store{}, usageError{err}
	} else if err != nil {
		return checkpoint.Store{}, err
	}
	a.closers = append(a.closers, closeFS)
	return checkpoint.Store{FS: fsys, Logger: a.logger(), Progress: a.progress()}, nil
}

// openSaver becomes the writer of a store. The caller closes the Saver.
func openSaver(ctx context.Context, store checkpoint.Store, options checkpoint.Options) (*checkpoint.Saver, error) {
	options.Logger, options.Progress, options.Events = store.Logger, store.Progress, store.Events
	return checkpoint.Open(ctx, store.FS, options)
}

// logger writes to stderr, quoting whatever is not plain text.
func (a *app) logger() *slog.Logger {
	dropTime := func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return attr
	}
	return slog.New(slog.NewTextHandler(belowBar{&a.bar, a.stderr}, &slog.HandlerOptions{ReplaceAttr: dropTime}))
}

// timedLogger is logger for a command that runs for days.
func (a *app) timedLogger() *slog.Logger { return slog.New(slog.NewTextHandler(a.stderr, nil)) }

func (a *app) finish() {
	a.bar.clear()
	for _, closeFS := range slices.Backward(a.closers) {
		_ = closeFS() // all that was written is durable already
	}
}

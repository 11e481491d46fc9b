package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/internal/rehearse"
)

const mostPathsShown = 8

func (a *app) rehearseCommand() *cobra.Command {
	options := rehearse.Options{Steps: 12}
	cmd := &cobra.Command{
		Use:   "rehearse -- COMMAND...",
		Short: "Test whether a Python trainer resumes exactly",
		Long: `Run the first steps of COMMAND unbroken, twice, and then with kills and restarts,
and compare its state after every step. Its checkpoints go to a scratch folder, and
its real root is not touched. Its output goes to stderr.

The verdict is exact, differs or not-repeatable. The exit code is 0 for exact, and
7 for the others.

The trainer may use steps, a plug-in or a Store. In a loop of its own, and with DCP,
each save counts as a step. The verdict is also differs if a restart loses a tensor,
module, optimizer or scheduler that training changes, even before that affects the
saved state.

cache_dir, memory_dir and metrics_listen are ignored. Roots that the trainer only
reads stay the real ones. Commands and Go programs that it starts can read a real
root, but every write to one fails, and 'ckpt ps' cannot change a job.

A process that has CKPT_REHEARSAL but was not started by a running rehearsal gets an
error. On macOS it checks only that the rehearsal is running.`,
		Example: `  ckpt rehearse -- python train.py
  ckpt rehearse --steps 50 -- torchrun --nproc-per-node 2 train.py`,
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() != 0 || len(args) == 0 {
				return errors.New("the form is: ckpt " + cmd.Use)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Command, options.Output, options.Logger = args, a.stderr, a.logger()
			result, err := rehearse.Run(cmd.Context(), options)
			if err != nil {
				return err
			}
			if err := a.report(result, func(t *table) { describeRehearsal(t, result) }); err != nil {
				return err
			}
			if result.Verdict != rehearse.Exact {
				return exitStatus(exitNotExact)
			}
			return nil
		},
	}
	addCountFlag(cmd.Flags(), &options.Steps, "steps", 2, "compare `N` steps")
	cmd.Flags().StringVar(&options.Scratch, "scratch", os.TempDir(), "the `FOLDER` for the checkpoints, which needs room for three")
	return cmd
}

func describeRehearsal(t *table, result rehearse.Result) {
	switch result.Verdict {
	case rehearse.Exact:
		t.linef("exact: %d steps are as in an unbroken run, %s", result.Steps, describeKills(result.Kills))
	case rehearse.Differs:
		t.linef("differs: at step %d, %s", *result.Step, describeKills(result.Kills))
	case rehearse.NotRepeatable:
		t.linef("not-repeatable: two unbroken runs differ at step %d", *result.Step)
	}
	describeFindings(t, result)
	if rest := result.Repeatable; rest != nil && rest.Verdict == rehearse.Exact {
		t.linef("All that does repeat is the same after kills.")
	} else if rest != nil {
		t.linef("What does repeat differs after a kill, at step %d:", *rest.Step)
		describeFindings(t, *rest)
	}
}

func describeKills(steps []int64) string {
	switch len(steps) {
	case 0:
		return "before any kill"
	case 1:
		return "with a kill after step " + some(steps)
	}
	return "with kills after steps " + some(steps)
}

func describeFindings(t *table, result rehearse.Result) {
	if len(result.Paths) > 0 {
		t.linef("  paths: %s", some(result.Paths))
	}
	for _, cause := range result.Causes {
		t.linef("  likely cause: %s", cause)
	}
	if len(result.StartOver) > 0 {
		t.linef("  not restored: %s. That had no effect in these steps; if it can later, put it in the state", some(result.StartOver))
	}
}

func some[T any](values []T) string {
	var texts []string
	for _, value := range values[:min(len(values), mostPathsShown)] {
		texts = append(texts, fmt.Sprint(value))
	}
	if more := len(values) - len(texts); more > 0 {
		texts = append(texts, fmt.Sprint("and ", more, " more"))
	}
	return strings.Join(texts, ", ")
}

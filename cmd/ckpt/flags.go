package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

// operands checks the arguments against the command's usage line, where those in
// brackets are optional.
func operands(cmd *cobra.Command, args []string) error {
	names := strings.Fields(cmd.Use)[1:]
	if len(args) > 0 && len(names) == 0 {
		return fmt.Errorf("unexpected argument %q; %s takes only flags, which --help lists", args[0], cmd.CommandPath())
	}
	if len(args) > len(names) && !strings.Contains(cmd.Use, "...") {
		return fmt.Errorf("unexpected argument %q; the form is: ckpt %s", args[len(names)], cmd.Use)
	}
	if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
		return fmt.Errorf("%s is missing; the form is: ckpt %s", names[len(args)], cmd.Use)
	}
	return nil
}

// addStatusFlags defines the flags that say where training stands.
func addStatusFlags(flags *pflag.FlagSet, status *trainstatus.Status) {
	addCountFlag(flags, &status.Step, "step", 0, "completed training `STEPS`")
	addCountFlag(flags, &status.Epoch, "epoch", 0, "completed `EPOCHS`")
	addAnnotationFlags(flags, status)
}

func addAnnotationFlags(flags *pflag.FlagSet, status *trainstatus.Status) {
	status.Metrics, status.Labels = trainstatus.Metrics{}, map[string]string{}
	flags.Func("metric", "a measurement, as `NAME=VALUE`; may be repeated", func(text string) error {
		at := strings.LastIndex(text, "=")
		value, err := strconv.ParseFloat(strings.TrimSpace(text[at+1:]), 64)
		if at < 1 || err != nil {
			return errors.New("write it as NAME=NUMBER, such as loss=0.25")
		}
		status.Metrics[strings.TrimSpace(text[:at])] = value
		return status.Validate()
	})
	flags.Func("label", "free text, as `KEY=VALUE`; may be repeated", func(text string) error {
		key, value, ok := strings.Cut(text, "=")
		if !ok || key == "" {
			return errors.New("write it as KEY=VALUE")
		}
		status.Labels[key] = value
		return status.Validate()
	})
}

// addCountFlag reads base 10 only, so that a zero-padded step is not octal.
func addCountFlag[T int | int64](flags *pflag.FlagSet, value *T, name string, least int64, usage string) {
	flags.Func(name, usage, func(text string) error {
		n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
		if err != nil || n < least {
			return fmt.Errorf("it must be a whole number, %d or more", least)
		}
		*value = T(n)
		return nil
	})
}

// addKeepFlags defines the retention flags. Check the result with checkKeep.
func addKeepFlags(flags *pflag.FlagSet, policy *checkpoint.Policy) {
	add := func(flag, rule, usage string) {
		flags.Func(flag, usage, func(text string) error { return policy.Set(rule, text) })
	}
	add("keep-last", "last", "keep the newest `K`")
	add("keep-best", "best", "keep the best `K` by --best-by")
	add("best-by", "best_by", "the metric for --keep-best, as `NAME:min|max`")
	add("keep-unscored", "unscored", "keep the newest `K` that lack the --best-by metric, for 'ckpt annotate' to add")
	add("keep-every", "every", "keep one for every so many `STEPS`")
	add("keep-within", "within", "keep those no older than `DURATION`, such as 90m, 12h or 7d")
}

func checkKeep(policy checkpoint.Policy) error {
	if policy.Unscored > 0 && policy.Best == 0 {
		return usagef("--keep-unscored needs --keep-best and --best-by")
	}
	if policy.Validate() != nil {
		return usagef("--keep-best and --best-by go together")
	}
	return nil
}

// addWriteFlags defines the flags that say how checkpoints are stored and kept.
func addWriteFlags(flags *pflag.FlagSet, options *checkpoint.Options) {
	addKeepFlags(flags, &options.Keep)
	flags.BoolVar(&options.Compress, "compress", false, "store the files losslessly compressed")
	flags.BoolVar(&options.Incremental, "incremental", false, "leave out chunks that the previous checkpoint holds")
}

// addRankFlags defines the flags of a collective command. Check them with checkRanks.
func addRankFlags(flags *pflag.FlagSet, ranks *checkpoint.Ranks) {
	addCountFlag(flags, &ranks.Rank, "rank", 0, "this process's `RANK`, from 0")
	addCountFlag(flags, &ranks.WorldSize, "world-size", 1, "the `COUNT` of ranks that run this command together")
	flags.StringVar(&ranks.Launch, "launch", "", "an `ID` that is the same on all ranks, and new every time")
	flags.DurationVar(&ranks.Timeout, "timeout", 10*time.Minute, "how long to wait for the other ranks")
}

func checkRanks(flags *pflag.FlagSet, ranks checkpoint.Ranks) error {
	switch {
	case ranks.WorldSize > 1 && (!flags.Changed("rank") || ranks.Launch == ""):
		return usagef("--world-size needs --rank and --launch")
	case ranks.Rank >= max(1, ranks.WorldSize):
		return usagef("--rank %d needs a larger --world-size", ranks.Rank)
	case ranks.Timeout <= 0:
		return usagef("--timeout must be positive")
	}
	return nil
}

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
	"github.com/ckpt/ckpt/cmd/ckpt/internal/age"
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
	addCountFlag(flags, &policy.Last, "keep-last", 1, "keep the newest `K`")
	addCountFlag(flags, &policy.Best, "keep-best", 1, "keep the best `K` by --best-by")
	addCountFlag(flags, &policy.Unscored, "keep-unscored", 1, "keep the newest `K` that lack the --best-by metric, for 'ckpt annotate' to add")
	addCountFlag(flags, &policy.Every, "keep-every", 1, "keep those whose step is a multiple of `STEPS`")
	flags.Func("best-by", "the metric for --keep-best, as `NAME:min|max`", func(text string) error {
		at := strings.LastIndex(text, ":")
		direction := strings.ToLower(strings.TrimSpace(text[at+1:]))
		if at < 1 || direction != "min" && direction != "max" {
			return errors.New("write it as NAME:min or NAME:max")
		}
		policy.BestBy, policy.Maximize = strings.TrimSpace(text[:at]), direction == "max"
		return nil
	})
	flags.Func("keep-within", "keep those no older than `DURATION`, such as 90m, 12h or 7d", func(text string) (err error) {
		policy.Within, err = parseAge(text)
		return err
	})
}

// parseAge refuses zero, which would turn the flag's rule off without a word.
func parseAge(text string) (time.Duration, error) {
	parsed, err := age.Parse(text)
	if err == nil && parsed == 0 {
		return 0, age.ErrSyntax
	}
	return parsed, err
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

// Ckpt lists, checks, prunes, copies and converts training checkpoints, supervises
// trainers and serves parameter tables. Run "ckpt help", or see docs/reference/commands.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fsurl"
)

const (
	exitFailed       = 1
	exitUsage        = 2
	exitNoCheckpoint = 3
	exitDamage       = 4
	exitFenced       = 5
	exitStale        = 6
	exitNotExact     = 7
	exitDiverged     = 8
)

// A usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// joinSuggestions puts cobra's guesses at a mistyped command on the error's own line.
var joinSuggestions = strings.NewReplacer("\n\nDid you mean this?\n\t", "; try ", "\n\t", " or ")

// An exitStatus ends the program with that code, and prints nothing.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() {
	// The first signal winds the command down cleanly; a second one kills it.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	a := &app{stdout: os.Stdout, stderr: os.Stderr, openFS: fsurl.Open}
	os.Exit(a.execute(ctx, os.Args[1:]))
}

func (a *app) execute(ctx context.Context, args []string) int {
	root := a.rootCommand()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	a.finish()
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if !a.started {
		err = usagef("%s", joinSuggestions.Replace(err.Error()))
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	for line := range strings.Lines(err.Error()) {
		line = strings.TrimSpace(line)
		if line != "" {
			fmt.Fprintln(a.stderr, "ckpt:", printable(line))
		}
	}
	code := exitCode(err)
	switch code {
	case exitUsage:
		fmt.Fprintf(a.stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
	case exitFenced:
		fmt.Fprintln(a.stderr, "Another job has opened this root since. Stop one of the two, or give each its own root.")
	}
	return code
}

func exitCode(err error) int {
	switch {
	case errors.As(err, &usageError{}):
		return exitUsage
	case errors.Is(err, errStale), errors.Is(err, errStuck):
		return exitStale
	case errors.Is(err, checkpoint.ErrFenced):
		return exitFenced
	case errors.Is(err, checkpoint.ErrCorrupt):
		return exitDamage
	case errors.Is(err, checkpoint.ErrDiverged):
		return exitDiverged
	case errors.Is(err, checkpoint.ErrNoCheckpoint), errors.Is(err, errNoStart):
		return exitNoCheckpoint
	}
	return exitFailed
}

package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/internal/host"
)

func (a *app) agentCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "agent",
		Short:   "Save and load for the Python package, which starts this command itself",
		Example: "  ckpt agent",
		Hidden:  true,
		Args:    operands,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// Schedulers signal every process of a job to ask for a last save, and
			// this one has to make it. It ends when its trainer does.
			signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGPIPE)
			return host.ServeParent(context.WithoutCancel(cmd.Context()), os.Stdin, a.logger())
		},
	}
}

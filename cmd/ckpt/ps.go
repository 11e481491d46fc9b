package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/internal/host/target"
	"github.com/ckpt/ckpt/internal/rehearse/realroot"
	"github.com/ckpt/ckpt/ps/client"
)

func (a *app) psCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ps",
		Short:   "Look at, or act on, a running parameter server job",
		Example: "  ckpt ps status --servers 127.0.0.1:7070,127.0.0.1:7071\n  ckpt ps save --servers ps-0.ps:7070 --tls-ca ca.crt --token-file token",
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usagef("unknown command %q; try status, save, shrink or export", args[0])
			}
			return usagef("a command is missing; try status, save, shrink or export")
		},
	}
	cmd.AddCommand(a.psStatusCommand(), a.psSaveCommand(), a.psShrinkCommand(), a.psExportCommand())
	return cmd
}

// onJob gives cmd the flags that reach a job, and has it run with a client of that job.
func onJob(cmd *cobra.Command, run func(context.Context, *client.Client) error) *cobra.Command {
	var job target.Job
	var timeout time.Duration
	flags := cmd.Flags()
	flags.StringSliceVar(&job.Servers, "servers", nil, "every server's HOST:PORT in rank order, as a `LIST` with commas")
	flags.StringVar(&job.TokenFile, "token-file", "", "the `FILE` that holds the servers' token")
	flags.BoolVar(&job.TLS, "tls", false, "use TLS, which the other --tls flags imply")
	flags.StringVar(&job.CA, "tls-ca", "", "the `FILE` of certificates that verify the servers (default: the system's)")
	flags.StringVar(&job.Cert, "tls-cert", "", "the `FILE` of a client certificate")
	flags.StringVar(&job.Key, "tls-key", "", "the `FILE` of its key")
	flags.DurationVar(&timeout, "timeout", 10*time.Second, "how long to keep trying a server that does not answer")
	cmd.Args = operands
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if len(job.Servers) == 0 {
			return usagef("--servers is missing")
		}
		if timeout <= 0 {
			return usagef("--timeout must be positive")
		}
		isDryRun, _ := flags.GetBool("dry-run") // false if there is no such flag
		if err := realroot.CheckNoRehearsal(); err != nil && cmd.Name() != "status" && !isDryRun {
			return err
		}
		c, err := job.Dial(cmd.Context(), 0, timeout)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd.Context(), c)
	}
	return cmd
}

func (a *app) psSaveCommand() *cobra.Command {
	return onJob(&cobra.Command{
		Use:   "save",
		Short: "Commit a checkpoint now",
		Long: `Commit a checkpoint while training goes on. A job with a sync table is saved at the end
of a step, which the command waits for.`,
		Example: "  ckpt ps save --servers 127.0.0.1:7070",
	}, func(ctx context.Context, c *client.Client) error {
		number, err := c.SaveNow(ctx)
		if err != nil {
			return err
		}
		return a.report(map[string]int64{"number": number}, func(t *table) { t.linef("committed checkpoint %d", number) })
	})
}

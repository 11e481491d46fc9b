package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/serve"
	"github.com/ckpt/ckpt/internal/retryhook"
	"github.com/ckpt/ckpt/role"
)

func (a *app) serveCommand() *cobra.Command {
	var (
		file   string
		given  serve.Config
		rank   int
		follow bool
	)
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a parameter server",
		Long: `Serve one share of a job's dense and sparse tables over gRPC. The server restores the
newest checkpoint before it listens, and saves on SIGTERM. The smallest file is:

  root: runs/ctr
  sparse:
    embeddings: {dim: 8}

With --follow it only answers pulls, from the newest version at the root. It writes
nothing, and needs neither tables nor a file.

docs/reference/settings.md lists every key. Flags override the file.`,
		Example: `  ckpt serve --config serve.yaml
  ckpt serve --config serve.yaml --rank 1 --metrics-listen 127.0.0.1:9091
  ckpt serve --follow --root runs/ctr --listen 127.0.0.1:7080`,
		Args: operands,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var config serve.Config
			var err error
			if file != "" {
				config, err = serve.ReadConfig(file)
			} else if !follow {
				err = usagef("--config is missing")
			}
			if err != nil {
				return err
			}
			config.Root = cmp.Or(given.Root, config.Root)
			config.Listen = cmp.Or(given.Listen, config.Listen)
			config.MetricsListen = cmp.Or(given.MetricsListen, config.MetricsListen)
			if cmd.Flags().Changed("insecure") {
				config.Insecure = given.Insecure
			}
			var place role.Options
			if cmd.Flags().Changed("rank") {
				place.Rank = &rank
			}
			run := serve.Run
			if follow {
				run = serve.Follow
			}
			logger := a.timedLogger()
			return run(retryhook.WithLogger(cmd.Context(), logger), config, place, logger, func(ready serve.Ready) error {
				return a.report(ready, func(t *table) {
					t.linef("server %d of %d is ready on %s", ready.Server, ready.Servers, ready.Address)
				})
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&file, "config", "", "the YAML or JSON `FILE` that describes the tables")
	flags.StringVar(&given.Root, "root", "", "the `ROOT` that holds the checkpoints")
	flags.StringVar(&given.Listen, "listen", "", "the `HOST:PORT` to serve on (default: this server's own, or 127.0.0.1:7070)")
	flags.StringVar(&given.MetricsListen, "metrics-listen", "", "the `HOST:PORT` of Prometheus metrics (default: none)")
	flags.BoolVar(&given.Insecure, "insecure", false, "listen beyond loopback without TLS and a token or client certificates")
	flags.BoolVar(&follow, "follow", false, "be a read-only replica of the checkpoints or exports at the root")
	addCountFlag(flags, &rank, "rank", 0, "this server's `RANK` among the servers (default: from the launcher)")
	return cmd
}

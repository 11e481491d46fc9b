package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/metrics"
	"github.com/ckpt/ckpt/internal/host/supervise"
)

func (a *app) runCommand() *cobra.Command {
	var watched, metricsAddress string
	options := supervise.Options{Stdout: os.Stdout, Stderr: os.Stderr}
	saving := &options.Saving
	cmd := &cobra.Command{
		Use:   "run ROOT -- COMMAND...",
		Short: "Supervise a trainer: restore, commit and restart",
		Long: `Restore the newest checkpoint that verifies, and start COMMAND with CKPT_RESUME
naming its folder (empty on a first run) and CKPT_STEP its step. COMMAND saves by
running 'ckpt done DIR --step N', or with Python's Saver or Store.

Signals go to the trainer, also below a shell or torchrun, and not to its data
loader's workers. After SIGTERM, SIGINT or SIGHUP it has the grace period to save,
and is not restarted. Nothing that COMMAND starts outlives it. The exit code is
COMMAND's, unless storage fails or a newer writer fences this one.

Ranks come from the flags or else the launcher; 'ckpt role' shows them.`,
		Example: `  ckpt run runs/exp1 --keep-last 3 --max-restarts 5 -- python train.py
  srun ckpt run s3://bucket/exp1 --merge --grace 10m -- python train.py`,
		Args: func(cmd *cobra.Command, args []string) error {
			if watched == "" && (cmd.ArgsLenAtDash() != 1 || len(args) < 2) {
				return errors.New("the form is: ckpt " + cmd.Use)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if watched != "" {
				supervise.Watch(os.Stdin, watched)
				return nil
			}
			saving.Ranks, err = launcherRanks(cmd.Flags(), saving.Ranks)
			if err != nil {
				return err
			}
			if err := checkRun(options); err != nil {
				return err
			}
			options.Command = args[1:]
			return a.supervise(cmd.Context(), args[0], metricsAddress, options)
		},
	}
	flags := cmd.Flags()
	addCountFlag(flags, &options.MaxRestarts, "max-restarts", 0, "restart a failed COMMAND up to `N` times")
	flags.DurationVar(&options.Backoff, "backoff", time.Second, "the first pause before a restart; it doubles")
	flags.DurationVar(&options.Grace, "grace", 5*time.Minute, "how long COMMAND, commits and uploads have after a stop signal")
	flags.BoolVar(&options.SignalGroup, "signal-group", false, "send signals to COMMAND's whole process group, workers included")
	flags.StringVar(&watched, "watchdog", "", "be the watchdog of the attempt with this "+supervise.RunVar)
	flags.Lookup("watchdog").Hidden = true
	flags.StringVar(&options.Scratch, "scratch", ".", "the `FOLDER` to restore into")
	flags.BoolVar(&options.Merge, "merge", false, "restore the files of all ranks, not only this one's")
	flags.StringVar(&saving.CacheDir, "cache-dir", "", "commit to this local `FOLDER` first, and upload in the background")
	flags.StringVar(&metricsAddress, "metrics-listen", "", "serve Prometheus metrics on `[HOST:]PORT`; the host is loopback unless given")
	addWriteFlags(flags, saving)
	addRankFlags(flags, &saving.Ranks)
	return cmd
}

// supervise returns the child's exit code as an exitStatus, or else what failed.
func (a *app) supervise(ctx context.Context, root, metricsAddress string, options supervise.Options) error {
	store, err := a.open(ctx, root)
	if err != nil {
		return err
	}
	if metricsAddress != "" {
		server, err := metrics.Serve(metricsAddress)
		if err != nil {
			return err
		}
		defer server.Close()
		options.Saving.Events = server.Observe
		store.Logger.Info("serving metrics", "url", "http://"+server.Address+"/metrics")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	options.Watchdog = []string{self, "run", "--watchdog"}
	options.Env, err = childEnv(self, root)
	if err != nil {
		return err
	}
	if !term.IsTerminal(int(os.Stdin.Fd())) { // a read from a background group would stop the child
		options.Stdin = os.Stdin
	}
	options.Store, options.Logger, options.Saving.Logger = store.FS, store.Logger, store.Logger
	options.Open = func(ctx context.Context, saving checkpoint.Options) (*checkpoint.Saver, error) {
		return checkpoint.Open(ctx, store.FS, saving)
	}

	code, err := supervise.Run(ctx, options)
	if err != nil {
		return err
	}
	return exitStatus(code)
}

func checkRun(options supervise.Options) error {
	saving := options.Saving
	switch {
	case options.Backoff <= 0 || options.Grace <= 0 || saving.Ranks.Timeout <= 0:
		return usagef("--backoff, --grace and --timeout must be positive")
	case options.MaxRestarts > 0 && saving.Ranks.WorldSize > 1:
		return usagef("--max-restarts is for one process; %d ranks must be restarted together, by their launcher", saving.Ranks.WorldSize)
	}
	return checkKeep(saving.Keep)
}

// childEnv names the store and this program, wherever the child may chdir to.
func childEnv(self, root string) (env []string, err error) {
	if !strings.Contains(root, "://") {
		root, err = filepath.Abs(root)
	}
	return []string{"CKPT_BIN=" + self, "CKPT_ROOT=" + root}, err
}

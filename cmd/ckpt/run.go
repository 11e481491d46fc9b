package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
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
		Use:   "run [ROOT] -- COMMAND...",
		Short: "Supervise a trainer: restore, commit and restart",
		Long: `Start COMMAND, and see that its last save is finished, even if it is killed. Use it
as the first process of a container or of a Slurm task.

Signals go to the trainer, also below a shell or torchrun, and not to its data
loader's workers. After SIGTERM, SIGINT or SIGHUP it has the grace period to save,
and is not restarted. Nothing that COMMAND starts outlives it. The exit code is 75 if
a Python loop has saved and stopped, and else COMMAND's.

With ROOT, first restore the newest checkpoint that verifies. CKPT_RESUME names its
folder (empty on a first run) and CKPT_STEP its step. COMMAND saves by running
'ckpt done DIR --step N', or with Python's Saver or Store. It is a failure if storage
fails or a newer writer fences this one. Ranks come from the flags or else the
launcher; 'ckpt role' shows them.

Restarts: the pause has jitter, and is reset when a child commits. If torchrun wants
to restart a loop that has saved and stopped, it is ended if this process has had the
signal. Otherwise the job goes on, as it does when a node joins.

Signals: shells, make, 'go run' and processes without a handler get the signal, and
the search for the trainer goes on below them. torchrun and timeout do not get it,
since they would signal the trainer's whole process group. The search waits up to a
second for a process that blocks all signals, as one does while it starts another. A
process that was spared a stop signal gets it once its parent has gone, and torchrun
gets it if it starts new workers. SIGUSR1, SIGUSR2 and SIGQUIT wait for the next child
if none is running. They skip a daemon that has left the process group and has no
handler.

Stopping: the exit code is 128+N if signal N ended COMMAND, and 137 if a process or a
storage call is still stuck a second after the grace period. COMMAND gets the lesser
of --grace and your own CKPT_GRACE, and keeps your TORCH_ELASTIC_SHUTDOWN_TIMEOUT. As
a container's first process, this also stops the orphans of 'docker exec'.

If this process is killed, a watchdog kills COMMAND's process group, every process
with the same CKPT_ATTEMPT, and their descendants. If the watchdog is killed too, as
by 'pkill -9 ckpt', only COMMAND dies. The next run removes the restored folder.

COMMAND reads standard input only when that is not a terminal.`,
		Example: `  ckpt run --grace 280s -- torchrun --nproc-per-node 8 train.py
  ckpt run runs/exp1 --keep-last 3 --max-restarts 5 -- python train.py
  srun ckpt run s3://bucket/exp1 --merge --grace 10m -- python train.py`,
		Args: func(cmd *cobra.Command, args []string) error {
			if dash := cmd.ArgsLenAtDash(); watched == "" && (dash < 0 || dash > 1 || len(args) == dash) {
				return errors.New("the form is: ckpt " + cmd.Use)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if watched != "" {
				supervise.Watch(os.Stdin, watched)
				return nil
			}
			if err := shareGrace(cmd.Flags(), &options); err != nil {
				return err
			}
			hasRoot := cmd.ArgsLenAtDash() == 1
			if hasRoot {
				saving.Ranks, err = launcherRanks(cmd.Flags(), saving.Ranks)
			} else {
				err = refuseFlagsOfRoot(cmd.LocalNonPersistentFlags())
			}
			if err := cmp.Or(err, checkRun(options)); err != nil {
				return err
			}
			options.Command = args[cmd.ArgsLenAtDash():]
			if !hasRoot {
				return a.supervise(cmd.Context(), options)
			}
			return a.superviseWithRoot(cmd.Context(), args[0], metricsAddress, options)
		},
	}
	flags := cmd.Flags()
	addCountFlag(flags, &options.MaxRestarts, "max-restarts", 0, "restart a failed COMMAND up to `N` times")
	flags.DurationVar(&options.Backoff, "backoff", time.Second, "the first pause before a restart; it doubles")
	flags.DurationVar(&options.Grace, "grace", 5*time.Minute, "how long COMMAND, commits and uploads have after a stop signal")
	flags.BoolVar(&options.SignalGroup, "signal-group", false, "send signals to COMMAND's whole process group, workers included")
	flags.StringVar(&watched, "watchdog", "", "be the watchdog of the attempt that has this folder")
	flags.Lookup("watchdog").Hidden = true
	flags.StringVar(&options.Scratch, "scratch", ".", "the `FOLDER` to restore into")
	flags.BoolVar(&options.Merge, "merge", false, "restore the files of all ranks, not only this one's")
	flags.StringVar(&saving.CacheDir, "cache-dir", "", "commit to this local `FOLDER` first, and upload in the background")
	flags.StringVar(&metricsAddress, "metrics-listen", "", "serve Prometheus metrics on `[HOST:]PORT`; the host is loopback unless given")
	addWriteFlags(flags, saving)
	addRankFlags(flags, &saving.Ranks)
	return cmd
}

func (a *app) superviseWithRoot(ctx context.Context, root, metricsAddress string, options supervise.Options) error {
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
	if !strings.Contains(root, "://") {
		root, err = filepath.Abs(root) // wherever the child may chdir to
		if err != nil {
			return err
		}
	}
	options.Env = append(options.Env, "CKPT_ROOT="+root)
	options.Store, options.Saving.Logger = store.FS, store.Logger
	options.Open = func(ctx context.Context, saving checkpoint.Options) (*checkpoint.Saver, error) {
		return checkpoint.Open(ctx, store.FS, saving)
	}
	return a.supervise(ctx, options)
}

// supervise returns the child's exit code as an exitStatus, or else what failed.
func (a *app) supervise(ctx context.Context, options supervise.Options) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	options.Watchdog, options.Logger = []string{self, "run", "--watchdog"}, a.logger()
	options.Env = append(options.Env, "CKPT_BIN="+self)
	if !term.IsTerminal(int(os.Stdin.Fd())) { // a read from a background group would stop the child
		options.Stdin = os.Stdin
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

// refuseFlagsOfRoot keeps a flag such as --keep-last from being ignored.
func refuseFlagsOfRoot(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && !slices.Contains([]string{"max-restarts", "backoff", "grace", "signal-group"}, flag.Name) {
			err = usagef("--%s needs a ROOT before the --; without one, the trainer's own options apply", flag.Name)
		}
	})
	return err
}

// These hold the seconds that a trainer has after a stop signal. torchrun goes by the second
// when it gets the signal itself, as from a scheduler that signals every process.
const graceVar, torchrunGraceVar = "CKPT_GRACE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"

// shareGrace tells the child of --grace, whose default is the user's own CKPT_GRACE. The child
// keeps that value if it is the shorter.
func shareGrace(flags *pflag.FlagSet, options *supervise.Options) error {
	forChild := options.Grace
	if text := os.Getenv(graceVar); text != "" {
		seconds, err := strconv.ParseFloat(text, 64)
		fromVar := time.Duration(seconds * float64(time.Second))
		if err != nil || fromVar <= 0 {
			return usagef("%s is %q, which is no positive number of seconds", graceVar, text)
		}
		if !flags.Changed("grace") {
			options.Grace = fromVar
		}
		forChild = min(fromVar, options.Grace)
	}
	options.Env = append(options.Env, fmt.Sprint(graceVar, "=", forChild.Seconds()))
	if os.Getenv(torchrunGraceVar) == "" {
		options.Env = append(options.Env, fmt.Sprintf("%s=%.0f", torchrunGraceVar, math.Ceil(options.Grace.Seconds())))
	}
	return nil
}

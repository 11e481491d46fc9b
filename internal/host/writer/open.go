package writer

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A Supervisor is `ckpt run`, which is the root's writer when its child starts.
type Supervisor interface {
	// HandOver closes the supervisor's own Saver, and returns the options with its flags added.
	HandOver(options checkpoint.Options) (checkpoint.Options, error)
}

// Surroundings are what a job takes from its host.
type Surroundings struct {
	// Events is the trainer's pipe for events, or nil. The job closes it.
	Events    *os.File
	Presences *Presences
	// Supervisor is nil in an agent.
	Supervisor Supervisor
}

// Open starts the job, and fences the root's earlier writers.
func Open(ctx context.Context, t *trainer.Trainer, args *wire.OpenWriter, around Surroundings) (*Job, wire.Opened, error) {
	j := &Job{trainer: t, worldSize: args.WorldSize, hasMemory: len(args.MemoryDir) > 0, pretrained: args.Pretrained}
	// The wait for other ranks is not worth finishing for a trainer that has gone.
	opened, err := j.open(t.WhilePresent(ctx), args, around)
	if err != nil {
		j.release()
		return nil, wire.Opened{}, err
	}
	context.AfterFunc(ctx, j.saver.Abort)
	t.OnDeadline(j.setDeadline)
	return j, opened, nil
}

// open does all that can fail for other reasons before it fences anyone.
func (j *Job) open(ctx context.Context, args *wire.OpenWriter, around Surroundings) (opened wire.Opened, err error) {
	monitor := j.newMonitor(around.Events)
	keep, err := args.Keep.Policy()
	if err != nil {
		return opened, err
	}
	// A store's client may use this context to renew its credentials, also for the last save.
	store, closeFS, err := j.trainer.OpenStore(context.WithoutCancel(ctx), args.Root)
	if err != nil {
		return opened, err
	}
	j.store, j.closers = store, append(j.closers, closeFS)

	if len(args.Presence) > 0 {
		presence, leave, err := around.Presences.announce(string(args.Presence))
		if err != nil {
			return opened, err
		}
		j.closers = append(j.closers, leave)
		if args.Rank == 0 {
			record := j.startRecord(ctx, presence, around.Presences.lastSeen(string(args.Presence)))
			monitor.observers = append(monitor.observers, record.observe)
		}
		around.Presences.waitForOrphans(ctx, string(args.Presence), cmp.Or(args.Timeout.Duration(), 10*time.Minute), store.Logger)
	}
	// An orphan may have held the port until now.
	if args.MetricsListen != "" {
		opened.MetricsAddress, err = monitor.serveMetrics(args.MetricsListen)
		if err != nil {
			return opened, err
		}
	}

	options := checkpoint.Options{
		Keep: keep, Compress: args.Compress, Incremental: args.Incremental, MaxChain: args.MaxChain,
		Ranks:    checkpoint.Ranks{Rank: args.Rank, WorldSize: args.WorldSize, Launch: args.Launch, Timeout: args.Timeout.Duration()},
		CacheDir: string(args.CacheDir), CacheSize: args.CacheSize, AllowForeign: args.AllowForeign,
		MemoryDir: string(args.MemoryDir), MemoryCopies: args.MemoryCopies, MemoryAddress: args.MemoryAddress,
		Logger: store.Logger, Progress: store.Progress, Events: monitor.observe,
	}
	if around.Supervisor != nil {
		options, err = around.Supervisor.HandOver(options)
		if err != nil {
			return opened, err
		}
	}
	observe := options.Events
	options.Events = func(event checkpoint.Event) {
		if !j.isFinishing.Load() {
			observe(event)
		}
	}
	j.saver, err = checkpoint.Open(ctx, store.FS, options)
	return opened, err
}

// Package migrate writes a checkpoint that fits a job's changed tables.
//
// New tables start fresh, weights are kept where they still fit, and optimizer state is
// reset only where it must be. Tables are streamed, so it needs little memory. The old
// checkpoint stays as it is, and a rollback to it undoes a migration.
package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/kept"
	"github.com/ckpt/ckpt/trainstatus"
)

// Options say what the new checkpoint is to hold.
type Options struct {
	// Dense and Sparse are the tables as the servers will have them.
	Dense  map[string]ps.DenseConfig
	Sparse map[string]ps.SparseConfig
	// From, if set, is another root to start a new job from, at step 0. It is only read.
	From fs.FS
	// Number is the checkpoint to start from. By default it is the newest.
	Number int64
	// Drop names stored tables, or other parts, to let go. Any other is carried over.
	Drop []string
	// Reset names configured tables that start fresh.
	Reset []string
	// Fill gives a dense table the F32 tensors whose values it starts with, in order. A
	// name is a tensor's own, or PART/NAME.
	Fill map[string][]string

	// DryRun only plans, and writes nothing.
	DryRun   bool
	Compress bool
	Logger   *slog.Logger
}

// A Result tells what a migration did or would do.
type Result struct {
	Source checkpoint.Info
	Steps  []Step
	// Written is the new checkpoint. Its Number is 0 after a dry run, or if none was needed.
	Written checkpoint.Info
}

// A Step is what becomes of one part.
type Step struct {
	Part   string `json:"part"`
	Action Action `json:"action"`
	// Detail says what is kept, and what starts afresh.
	Detail string `json:"detail"`
}

// An Action is a kind of Step.
type Action string

// The actions.
const (
	Keep   Action = "keep"
	Change Action = "change"
	Add    Action = "add"
	Drop   Action = "drop"
)

// Run migrates root. It fences the root's writer only once it has a plan that needs a new
// checkpoint, and never falls back from a damaged one.
func Run(ctx context.Context, root fs.FS, options Options) (Result, error) {
	if err := options.validate(); err != nil {
		return Result{}, err
	}
	store := checkpoint.Store{FS: root, Logger: options.Logger}
	p, err := makePlan(ctx, store, options)
	if err != nil || options.DryRun {
		return p.Result, err
	}
	if p.needsCheckpoint {
		p, err = write(ctx, store, options)
	}
	if err != nil || options.From != nil {
		return p.Result, err
	}
	return p.Result, errors.Join(kept.Release(ctx, store, options.Drop), kept.ReleaseReturned(ctx, store, options.has))
}

func write(ctx context.Context, store checkpoint.Store, options Options) (plan, error) {
	saver, err := checkpoint.Open(ctx, store.FS, checkpoint.Options{Compress: options.Compress, Logger: options.Logger})
	if err != nil {
		return plan{}, err
	}
	defer saver.Close() // it has nothing in the background
	// A running job may have saved again before it was fenced.
	p, err := makePlan(ctx, store, options)
	if err != nil {
		return plan{}, err
	}
	p.Written, err = saver.SaveCheckpoint(ctx, p.status, p.parts...)
	return p, err
}

func (o Options) has(table string) bool {
	_, isDense := o.Dense[table]
	_, isSparse := o.Sparse[table]
	return isDense || isSparse
}

func (o Options) validate() (err error) {
	if len(o.Dense)+len(o.Sparse) == 0 {
		return errors.New("no tables are configured")
	}
	refuse := func(isWrong bool, format string, args ...any) {
		if isWrong {
			err = errors.Join(err, fmt.Errorf(format, args...))
		}
	}
	for name, config := range o.Dense {
		_, isSparse := o.Sparse[name]
		refuse(isSparse, "table %q is both dense and sparse", name)
		refuse(config.Validate() != nil, "table %q: %w", name, config.Validate())
	}
	for name, config := range o.Sparse {
		refuse(config.Validate() != nil, "table %q: %w", name, config.Validate())
	}
	for _, name := range o.Drop {
		refuse(o.has(name), "cannot drop %q, which is configured; take it out of the configuration, or reset it", name)
	}
	for _, name := range o.Reset {
		refuse(!o.has(name), "cannot reset %q, which is not configured", name)
	}
	for name := range o.Fill {
		_, isDense := o.Dense[name]
		refuse(!isDense, "cannot fill %q, which is not a configured dense table", name)
		refuse(slices.Contains(o.Reset, name), "cannot both fill and reset %q", name)
	}
	return err
}

// openSource returns the checkpoint to start from, and the status of the new one.
func openSource(ctx context.Context, store checkpoint.Store, options Options) (*checkpoint.Checkpoint, trainstatus.Status, error) {
	source := checkpoint.Store{FS: cmp.Or(options.From, store.FS), Logger: store.Logger}
	c, err := source.Inspect(ctx, options.Number)
	if err != nil {
		return nil, trainstatus.Status{}, err
	}
	if options.From == nil {
		// Scores that an evaluator added belong to the old model.
		saved, err := source.Describe(ctx, c.Info.Number)
		return c, saved.Status, err
	}
	infos, err := store.List(ctx)
	if err == nil && len(infos) > 0 {
		err = fmt.Errorf("%s has checkpoints of its own, which a new job at step 0 would bury; use a new root", store.FS)
	}
	return c, trainstatus.Status{Labels: map[string]string{"warm-start": c.Info.Path}}, err
}

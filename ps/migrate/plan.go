package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/kept"
	"github.com/ckpt/ckpt/ps/internal/trainers"
	"github.com/ckpt/ckpt/trainstatus"
)

// A plan is the new checkpoint, with nothing read yet but manifests and headers.
type plan struct {
	Result
	status          trainstatus.Status
	parts           []checkpoint.Part
	needsCheckpoint bool
}

type planner struct {
	plan
	options Options
	store   checkpoint.Store // that holds source
	source  *checkpoint.Checkpoint
	// copies has the checkpoint that keeps each table that a job has left out.
	copies map[string]int64
}

func makePlan(ctx context.Context, store checkpoint.Store, options Options) (plan, error) {
	source, status, err := openSource(ctx, store, options)
	if err != nil {
		return plan{}, err
	}
	store.FS = cmp.Or(options.From, store.FS)
	infos, err := store.List(ctx)
	if err != nil {
		return plan{}, err
	}
	p := &planner{options: options, store: store, source: source, copies: kept.Copies(infos)}
	p.Source, p.status, p.needsCheckpoint = source.Info, status, options.From != nil || options.Number != checkpoint.Newest

	names := slices.Concat(source.Parts(), options.Drop, slices.Collect(maps.Keys(options.Dense)), slices.Collect(maps.Keys(options.Sparse)))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if err := p.planPart(ctx, name); err != nil {
			return plan{}, fmt.Errorf("%q: %w", name, err)
		}
	}
	return p.plan, nil
}

func (p *planner) addStep(name string, action Action, detail string, state checkpoint.Snapshotter) {
	p.Steps = append(p.Steps, Step{name, action, detail})
	p.needsCheckpoint = p.needsCheckpoint || action != Keep
	if state != nil {
		p.parts = append(p.parts, checkpoint.Part{Name: name, State: state})
	}
}

func (p *planner) planPart(ctx context.Context, name string) error {
	src := p.source.Source(name)
	switch {
	case p.options.has(name):
		return p.planConfigured(ctx, name, src)
	case slices.Contains(p.options.Drop, name) && src != nil:
		p.addStep(name, Drop, "left out of the new checkpoint", nil)
	case slices.Contains(p.options.Drop, name) && p.copies[name] != 0:
		p.Steps = append(p.Steps, Step{name, Drop, fmt.Sprintf("its last copy, in checkpoint %d, is no longer kept", p.copies[name])})
	case src == nil:
		return fmt.Errorf("there is nothing of that name to drop; checkpoint %d has %q", p.Source.Number, p.source.Parts())
	case name == trainers.Part:
		return p.planTrainers(ctx, src)
	case slices.Contains(tableformat.TableNames(p.source), name):
		return p.planUnconfigured(name, src)
	default:
		return p.planOther(name, src)
	}
	return nil
}

func (p *planner) planConfigured(ctx context.Context, name string, src *checkpoint.Source) error {
	switch {
	case p.options.Fill[name] != nil:
		return p.planFilled(ctx, name)
	case slices.Contains(p.options.Reset, name) && (src != nil || p.copies[name] != 0):
		return p.planFresh(name, Change, "reset: starts fresh")
	case src != nil && !slices.Contains(tableformat.TableNames(p.source), name):
		return explainNotATable(ctx, name, src)
	case src != nil:
		return p.planStored(name, src, Keep, "")
	case p.copies[name] == 0:
		return p.planFresh(name, Add, "starts fresh")
	}
	older, err := p.store.Inspect(ctx, p.copies[name])
	if err != nil {
		return err
	}
	if older.Source(name) == nil {
		return fmt.Errorf("checkpoint %d is labelled as its last copy, and does not hold it; reset the table", older.Info.Number)
	}
	return p.planStored(name, older.Source(name), Add, fmt.Sprintf("comes back from checkpoint %d: ", older.Info.Number))
}

func (p *planner) planFresh(name string, action Action, detail string) (err error) {
	var table checkpoint.Snapshotter
	if config, isDense := p.options.Dense[name]; isDense {
		table, err = ps.NewDenseTable(config, ps.Place{})
	} else {
		config := p.options.Sparse[name]
		config.Disk = nil // the folder is on the servers' machines
		table, err = ps.NewSparseTable(config, ps.Place{})
	}
	p.addStep(name, action, detail, table)
	return err
}

func (p *planner) planStored(name string, src *checkpoint.Source, action Action, prefix string) error {
	stored, err := ps.OpenStored(src)
	if err != nil {
		return err
	}
	dense, isDense := p.options.Dense[name]
	if isDense != (stored.Dense != nil) {
		return incompatible.Errorf("it is stored as a %s, which cannot change between dense and sparse; reset the table", stored)
	}
	var table checkpoint.Snapshotter
	var changes []string
	if isDense {
		table, err = rewriteDense(src, stored, dense)
		changes = describeDenseChanges(*stored.Dense, dense)
	} else {
		table, err = rewriteSparse(src, stored, p.options.Sparse[name])
		changes = describeSparseChanges(*stored.Sparse, p.options.Sparse[name].WithDefaults())
	}
	if len(changes) > 0 && action == Keep {
		action = Change
	}
	p.addStep(name, action, prefix+describeTable(stored, changes), table)
	return err
}

func (p *planner) planUnconfigured(name string, src *checkpoint.Source) error {
	stored, err := ps.OpenStored(src)
	if err != nil {
		return err
	}
	var table checkpoint.Snapshotter
	if stored.Dense != nil {
		table, err = rewriteDense(src, stored, *stored.Dense)
	} else {
		table, err = rewriteSparse(src, stored, *stored.Sparse)
	}
	p.addStep(name, Keep, "not configured; carried over until it is dropped", table)
	return err
}

// planTrainers keeps the trainers' records in step with their own parts.
func (p *planner) planTrainers(ctx context.Context, src *checkpoint.Source) error {
	var records []trainers.Record
	staged, err := checkpoint.JSON(&records).Restore(ctx, src)
	if err != nil {
		return err
	}
	staged.Apply()
	detail := "every trainer goes on from its own status"
	for i, record := range records {
		for _, part := range record.Parts {
			if name := trainers.StatePrefix(i) + part; slices.Contains(p.options.Drop, name) {
				p.parts = append(p.parts, checkpoint.Part{Name: name, State: droppedState{}})
			}
		}
		if p.options.From != nil {
			records[i], detail = trainers.Record{Parts: record.Parts}, "every trainer starts at step 0"
		}
	}
	p.addStep(trainers.Part, Keep, detail, checkpoint.JSON(&records))
	return nil
}

func (p *planner) planOther(name string, src *checkpoint.Source) error {
	share := src.Shares[0]
	if len(src.Shares) > 1 || share.Base != nil {
		return errors.New("several ranks or checkpoints hold it, and it is not a table, so it cannot be carried over; drop it")
	}
	p.addStep(name, Keep, "not a table; carried over as it is", copiedShare{share})
	return nil
}

// A droppedState tells a trainer to start that part of its state afresh.
type droppedState struct{}

func (droppedState) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return &checkpoint.Snapshot{Kind: trainers.DroppedKind}, nil
}

func (droppedState) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.ErrUnsupported
}

// A copiedShare saves a stored share again.
type copiedShare struct{ share *checkpoint.Share }

func (c copiedShare) Capture(ctx context.Context, _ checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	detail, err := c.share.ReadDetail(ctx)
	snapshot := &checkpoint.Snapshot{Kind: c.share.Kind, Meta: c.share.Meta, Detail: detail}
	for _, file := range c.share.Files {
		snapshot.Files = append(snapshot.Files, checkpoint.File{Name: file.Name(), SizeHint: file.Size(), Write: func(ctx context.Context, w io.Writer) error {
			r := file.Open(ctx, 0, -1)
			defer r.Close()
			_, err := io.Copy(w, r)
			return err
		}})
	}
	return snapshot, err
}

func (copiedShare) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.ErrUnsupported
}

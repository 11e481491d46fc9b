package checkpoint

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/trainstatus"
)

// Annotate adds metrics and labels to a committed checkpoint, replacing those of the same
// names. It is for an evaluator in another process, and fences nobody.
//
// List, Inspect and the keep rules see them. A load does not: it returns the status as it
// was saved, so that a resumed trainer does not pass a score on to later checkpoints.
//
// Once it has returned nil, not even a prune that is already running deletes the checkpoint
// for want of them. If a prune was first, or has already deleted the checkpoint because of
// this very score, the error is ErrNoCheckpoint.
func (s Store) Annotate(ctx context.Context, number int64, metrics trainstatus.Metrics, labels map[string]string) (Info, error) {
	if len(metrics)+len(labels) == 0 {
		return Info{}, errors.New("an annotation needs a metric or a label")
	}
	return s.annotate(ctx, number, format.Annotation{Metrics: metrics, Labels: labels})
}

func (s Store) annotate(ctx context.Context, number int64, annotation format.Annotation) (Info, error) {
	ctx, end := s.begin(ctx)
	defer end()
	slot, err := s.readNumberOrNewest(ctx, number)
	if err != nil || slot.Unreadable != nil {
		return Info{}, errors.Join(err, slot.Unreadable)
	}
	infos := []Info{s.describe(slot.Manifest.Summarize())}
	if err := s.ledger().Annotations.Add(ctx, infos[0].reference(), annotation); err != nil {
		return Info{}, fmt.Errorf("annotate checkpoint %d: %w", slot.Number, err)
	}
	_, err = s.applyAnnotations(ctx, s.ledger(), infos)
	return infos[0], err
}

// appliedAnnotations says which annotations some statuses have been given.
type appliedAnnotations struct {
	index ledger.AnnotationIndex
	// incomplete are the checkpoints with a damaged one, whose true score is not known.
	incomplete []int64
}

func (s Store) applyAnnotations(ctx context.Context, root ledger.Ledger, infos []Info) (applied appliedAnnotations, err error) {
	applied.index, err = root.Annotations.List(ctx)
	if err != nil || len(applied.index) == 0 {
		return applied, err
	}
	references := make([]format.Ancestor, len(infos))
	for i := range infos {
		references[i] = infos[i].reference()
	}
	annotations, err := root.Annotations.Read(ctx, applied.index, references)
	for i := range infos {
		for _, annotation := range annotations[i] {
			if annotation.Problem != nil {
				s.logger().Warn("ignoring a damaged annotation", "number", infos[i].Number, "error", annotation.Problem)
				applied.incomplete = append(applied.incomplete, infos[i].Number)
			}
			if !infos[i].Health.Scanned {
				infos[i].Health = annotation.Health
			}
			annotation.AddTo(&infos[i].Status)
		}
	}
	return applied, err
}

package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A checkpoint's annotations are published as NUMBER.UUID.1, .2 and so on with no gaps.
// That orders them without a clock, and a prune can tell with one look that another has come.

// An AnnotationIndex says how many annotations each checkpoint has.
type AnnotationIndex map[format.Ancestor]int64

func annotationDir(of format.Ancestor, suffix string) string {
	return path.Join(format.AnnotationsDir, format.Number(of.Number)+"."+of.UUID+"."+suffix)
}

// Annotations adds and reads the metrics and labels that checkpoints gain after their commit.
type Annotations struct {
	tree  atomicfs.Tree
	slots Slots
	marks Marks
}

// List counts the annotations of all checkpoints.
func (a Annotations) List(ctx context.Context) (AnnotationIndex, error) {
	entries, err := a.tree.FS.List(ctx, format.AnnotationsDir)
	index := AnnotationIndex{}
	for _, entry := range entries {
		n, rest, hasNumber := format.CutNumber(entry.Name)
		id, rest, _ := strings.Cut(rest, ".")
		if place, ok := format.ParseNumber(rest); ok && hasNumber {
			of := format.Ancestor{Number: n, UUID: id}
			index[of] = max(index[of], place)
		}
	}
	return index, err
}

// Read returns the annotations of each of the checkpoints, oldest first. One
// that is damaged or missing comes with its Problem set.
func (a Annotations) Read(ctx context.Context, index AnnotationIndex, checkpoints []format.Ancestor) ([][]format.Annotation, error) {
	annotations := make([][]format.Annotation, len(checkpoints))
	err := parallel.Each(ctx, parallelReads, len(checkpoints), func(ctx context.Context, i int) error {
		for place := range min(index[checkpoints[i]], format.MaxAnnotations) {
			annotation, err := a.readOne(ctx, annotationDir(checkpoints[i], format.Number(place+1)))
			if errors.Is(err, fs.ErrNotExist) {
				annotation.Problem, err = a.explainMissing(ctx, checkpoints[i], place+1)
			}
			if err != nil {
				return err
			}
			annotations[i] = append(annotations[i], annotation)
		}
		return nil
	})
	return annotations, err
}

// explainMissing finds no damage if it was swept along with its checkpoint.
func (a Annotations) explainMissing(ctx context.Context, of format.Ancestor, place int64) (damage, err error) {
	slot, err := a.slots.Read(ctx, of.Number)
	if err != nil || !slot.IsCheckpoint() {
		return nil, err
	}
	return format.Corruptf("%s is missing", path.Join(annotationDir(of, format.Number(place)), format.RecordFile)), nil
}

func (a Annotations) readOne(ctx context.Context, dir string) (format.Annotation, error) {
	if record, ok := a.slots.memory.recall(dir); ok {
		return record.value.(format.Annotation), nil
	}
	data, err := a.tree.ReadSmallFile(ctx, path.Join(dir, format.RecordFile))
	if err != nil {
		return format.Annotation{}, err
	}
	annotation := format.DecodeAnnotation(dir, data)
	if annotation.Problem == nil {
		a.slots.memory.remember(dir, annotation, len(data))
	}
	return annotation, nil
}

// Add adds an annotation after all others of a checkpoint. Once it has returned
// nil, no prune that ranked the checkpoint without it deletes that checkpoint.
func (a Annotations) Add(ctx context.Context, of format.Ancestor, annotation format.Annotation) error {
	annotation.Nonce = uuid.NewString()
	data, err := annotation.Encode()
	if err != nil {
		return err
	}
	publishErr := a.publish(ctx, of, annotation.Nonce, data)
	if fs.IsTransient(publishErr) {
		return publishErr
	}
	if err := a.marks.CheckNotDoomed(ctx, of.Number); err != nil {
		return err
	}
	slot, err := a.slots.ReadCheckpoint(ctx, of.Number)
	if slot.Manifest != nil && slot.Manifest.UUID != of.UUID {
		return fmt.Errorf("%w with UUID %s in %s", format.ErrNoCheckpoint, of.UUID, a.tree.FS)
	}
	return cmp.Or(err, publishErr)
}

func (a Annotations) publish(ctx context.Context, of format.Ancestor, nonce string, data []byte) error {
	index, err := a.List(ctx)
	if err != nil {
		return err
	}
	for place := index[of] + 1; place <= format.MaxAnnotations; place++ {
		err := a.tree.PublishSmall(ctx, atomicfs.Publication{
			Stage: annotationDir(of, "stage-"+nonce), Dir: annotationDir(of, format.Number(place)), File: format.RecordFile, Data: data,
		})
		if !errors.Is(err, atomicfs.ErrTaken) {
			return err
		}
	}
	return fmt.Errorf("it has %d annotations already, which is the limit", format.MaxAnnotations)
}

// hasNew reports whether a checkpoint has more than index says.
func (a Annotations) hasNew(ctx context.Context, of format.Ancestor, index AnnotationIndex) (bool, error) {
	return fs.Exists(ctx, a.tree.FS, path.Join(annotationDir(of, format.Number(index[of]+1)), format.RecordFile))
}

package atomicfs

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const attempts = 3

// ErrTaken means that a rival published under the same name first.
var ErrTaken = errors.New("another writer was first")

// A Publication makes Dir/File appear with all its data, for one of any number of
// rivals. Where there is rename, the rest of Stage appears with it.
type Publication struct {
	Stage, Dir, File string
	Data             []byte
	// Check, if set, runs just before each try.
	Check func(context.Context) error
}

// An unknownOutcome is a publication that may or may not have happened.
type unknownOutcome struct{ cause error }

func (u unknownOutcome) Error() string {
	return fmt.Sprintf("%v: %v", format.ErrUnknownOutcome, u.cause)
}

func (u unknownOutcome) Unwrap() []error { return []error{format.ErrUnknownOutcome, u.cause} }

// Publish returns ErrTaken if a rival won, and ErrUnknownOutcome if it cannot tell.
// After any other error the publication has not happened and never will.
func (t Tree) Publish(ctx context.Context, p Publication) error {
	if t.HasRename() {
		write := func(w io.Writer) error {
			_, err := w.Write(p.Data)
			return err
		}
		if err := t.CreatePrivate(ctx, path.Join(p.Stage, p.File), int64(len(p.Data)), write); err != nil {
			return err
		}
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	ctx = wait.Linger(ctx)
	if err := p.runCheck(ctx); err != nil {
		return err
	}
	failure := t.tryToPublish(ctx, p)
	if failure == nil {
		wait.NoteProgress(ctx)
		return nil
	}
	ctx, cancel := AfterFailure(ctx, failure)
	defer cancel()
	return t.resolveFailure(ctx, p, failure)
}

// resolveFailure finds out what a failed try did, and tries again if it did nothing.
func (t Tree) resolveFailure(ctx context.Context, p Publication, failure error) error {
	for tries := 1; ; tries++ {
		// Even "exists" may come from our own first request, retried on the way.
		found, err := t.readBack(ctx, p)
		if err == nil && !bytes.Equal(found, p.Data) {
			return ErrTaken
		}
		// It may have been the sync after the rename that failed.
		if err == nil && t.SyncParent(ctx, p.Dir) == nil {
			return nil
		}
		if tries == attempts || ctx.Err() != nil {
			return unknownOutcome{failure}
		}
		if err := p.runCheck(ctx); err != nil {
			return unknownOutcome{err}
		}
		failure = t.tryToPublish(ctx, p)
		if failure == nil {
			return nil
		}
	}
}

func (p Publication) runCheck(ctx context.Context) error {
	if p.Check == nil {
		return nil
	}
	return p.Check(ctx)
}

func (t Tree) readBack(ctx context.Context, p Publication) ([]byte, error) {
	if t.HasRename() {
		// NFS believes an earlier failed lookup until the parent is listed.
		if _, err := t.FS.List(ctx, path.Dir(p.Dir)); err != nil {
			return nil, err
		}
	}
	return t.ReadSmallFile(ctx, path.Join(p.Dir, p.File))
}

func (t Tree) tryToPublish(ctx context.Context, p Publication) error {
	if dirFS, ok := t.FS.(fs.DirFS); ok {
		return dirFS.Rename(ctx, p.Stage, p.Dir)
	}
	return fs.WriteFile(ctx, t.FS, path.Join(p.Dir, p.File), p.Data)
}

// SyncParent makes name durable in its folder.
func (t Tree) SyncParent(ctx context.Context, name string) error {
	if dirFS, ok := t.FS.(fs.DirFS); ok {
		return dirFS.Mkdir(ctx, path.Dir(name))
	}
	return nil
}

// PublishSmall publishes a folder that holds just one small file. That commits no
// checkpoint, so its error never matches ErrUnknownOutcome.
func (t Tree) PublishSmall(ctx context.Context, p Publication) error {
	err := t.Publish(ctx, p)
	if errors.Is(err, ErrTaken) && t.HasRename() {
		_ = t.FS.Remove(ctx, p.Stage) // or a later prune sweeps it
	}
	if unknown, ok := errors.AsType[unknownOutcome](err); ok {
		return unknown.cause
	}
	return err
}

// PublishRecord makes dir appear with record in it as JSON, or returns ErrTaken. stage is
// a folder that nobody else uses. check, if not nil, runs just before each try.
func (t Tree) PublishRecord(ctx context.Context, stage, dir string, record any, check func(context.Context) error) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return t.PublishSmall(ctx, Publication{Stage: stage, Dir: dir, File: format.RecordFile, Data: data, Check: check})
}

// ReadRecord reads what PublishRecord put in dir.
func (t Tree) ReadRecord(ctx context.Context, dir string, record any) error {
	data, err := t.ReadSmallFile(ctx, path.Join(dir, format.RecordFile))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, record); err != nil {
		return fmt.Errorf("read %s: %w", dir, err)
	}
	return nil
}

// ReadSmallFile reads at most one byte more than the largest manifest has.
func (t Tree) ReadSmallFile(ctx context.Context, name string) ([]byte, error) {
	r, err := t.FS.Open(ctx, name, 0, format.MaxManifestBytes+1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// CreatePrivate makes a file under a name that only this writer uses, so whatever
// is in the way was left by an earlier try.
func (t Tree) CreatePrivate(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	for try := 1; ; try++ {
		err := t.createWithProgress(ctx, name, sizeHint, write)
		if !errors.Is(err, fs.ErrExist) || try == attempts {
			return err
		}
		if err := t.Remove(ctx, name); err != nil {
			return err
		}
	}
}

// AfterFailure returns the context for tidying up after cause. If the store has
// already used up one call's retries, the rest get only a moment.
func AfterFailure(ctx context.Context, cause error) (context.Context, context.CancelFunc) {
	if fs.IsTransient(cause) {
		return wait.Briefly(ctx)
	}
	return wait.Linger(ctx), func() {}
}

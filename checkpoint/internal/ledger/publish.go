package ledger

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const attempts = 3

// ErrTaken means that a rival published under the same name first.
var ErrTaken = errors.New("another writer was first")

// A publication makes dir/file appear with all its data, for one of any number of
// rivals. Where there is rename, the rest of stage appears with it.
type publication struct {
	stage, dir, file string
	data             []byte
	// check, if set, runs just before each try.
	check func(context.Context) error
}

// An unknownOutcome is a publication that may or may not have happened.
type unknownOutcome struct{ cause error }

func (u unknownOutcome) Error() string {
	return fmt.Sprintf("%v: %v", format.ErrUnknownOutcome, u.cause)
}

func (u unknownOutcome) Unwrap() []error { return []error{format.ErrUnknownOutcome, u.cause} }

// publish returns ErrTaken if a rival won, and an unknownOutcome if it cannot tell.
// After any other error the publication has not happened and never will.
func (l Ledger) publish(ctx context.Context, p publication) error {
	if l.hasRename() {
		write := func(w io.Writer) error {
			_, err := w.Write(p.data)
			return err
		}
		if err := l.CreatePrivate(ctx, path.Join(p.stage, p.file), int64(len(p.data)), write); err != nil {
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
	failure := l.tryToPublish(ctx, p)
	if failure == nil {
		return nil
	}
	ctx, cancel := AfterFailure(ctx, failure)
	defer cancel()
	return l.resolveFailure(ctx, p, failure)
}

// resolveFailure finds out what a failed try did, and tries again if it did nothing.
func (l Ledger) resolveFailure(ctx context.Context, p publication, failure error) error {
	for tries := 1; ; tries++ {
		// Even "exists" may come from our own first request, retried on the way.
		found, err := l.readBack(ctx, p)
		if err == nil && !bytes.Equal(found, p.data) {
			return ErrTaken
		}
		// It may have been the sync after the rename that failed.
		if err == nil && l.syncParent(ctx, p.dir) == nil {
			return nil
		}
		if tries == attempts || ctx.Err() != nil {
			return unknownOutcome{failure}
		}
		if err := p.runCheck(ctx); err != nil {
			return unknownOutcome{err}
		}
		failure = l.tryToPublish(ctx, p)
		if failure == nil {
			return nil
		}
	}
}

func (p publication) runCheck(ctx context.Context) error {
	if p.check == nil {
		return nil
	}
	return p.check(ctx)
}

func (l Ledger) readBack(ctx context.Context, p publication) ([]byte, error) {
	if l.hasRename() {
		// NFS believes an earlier failed lookup until the parent is listed.
		if _, err := l.FS.List(ctx, path.Dir(p.dir)); err != nil {
			return nil, err
		}
	}
	return l.readSmallFile(ctx, path.Join(p.dir, p.file))
}

func (l Ledger) tryToPublish(ctx context.Context, p publication) error {
	if dirFS, ok := l.FS.(fs.DirFS); ok {
		return dirFS.Rename(ctx, p.stage, p.dir)
	}
	return fs.WriteFile(ctx, l.FS, path.Join(p.dir, p.file), p.data)
}

func (l Ledger) syncParent(ctx context.Context, name string) error {
	if dirFS, ok := l.FS.(fs.DirFS); ok {
		return dirFS.Mkdir(ctx, path.Dir(name))
	}
	return nil
}

// publishSmall publishes a folder that holds just one small file. That commits no
// checkpoint, so its error never matches ErrUnknownOutcome.
func (l Ledger) publishSmall(ctx context.Context, p publication) error {
	err := l.publish(ctx, p)
	if errors.Is(err, ErrTaken) && l.hasRename() {
		_ = l.FS.Remove(ctx, p.stage) // or a later prune sweeps it
	}
	if unknown, ok := errors.AsType[unknownOutcome](err); ok {
		return unknown.cause
	}
	return err
}

// PublishRecord makes dir appear with record in it as JSON, or returns ErrTaken.
// stage is a folder that nobody else uses.
func (l Ledger) PublishRecord(ctx context.Context, stage, dir string, record any) error {
	return l.publishRecordIf(ctx, stage, dir, record, nil)
}

func (l Ledger) publishRecordIf(ctx context.Context, stage, dir string, record any, check func(context.Context) error) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return l.publishSmall(ctx, publication{stage: stage, dir: dir, file: format.RecordFile, data: data, check: check})
}

// PollRecord is ReadRecord for a record that may be yet to come. On a mount it looks
// in a listing first, because NFS would remember a failed lookup for 30 seconds.
func (l Ledger) PollRecord(ctx context.Context, dir string, record any) (found bool, err error) {
	if l.hasRename() {
		dirs, _, err := fs.ListNames(ctx, l.FS, path.Dir(dir))
		if !slices.Contains(dirs, path.Base(dir)) {
			return false, err
		}
	}
	err = l.ReadRecord(ctx, dir, record)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// ReadRecord reads what PublishRecord put in dir.
func (l Ledger) ReadRecord(ctx context.Context, dir string, record any) error {
	data, err := l.readSmallFile(ctx, path.Join(dir, format.RecordFile))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, record); err != nil {
		return fmt.Errorf("read %s: %w", dir, err)
	}
	return nil
}

func (l Ledger) readSmallFile(ctx context.Context, name string) ([]byte, error) {
	r, err := l.FS.Open(ctx, name, 0, format.MaxManifestBytes+1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// CreatePrivate makes a file under a name that only this writer uses, so whatever
// is in the way was left by an earlier try.
func (l Ledger) CreatePrivate(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	for try := 1; ; try++ {
		err := l.FS.Create(ctx, name, sizeHint, write)
		if !errors.Is(err, fs.ErrExist) || try == attempts {
			return err
		}
		if err := l.Remove(ctx, name); err != nil {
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

package ledger

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/google/uuid"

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
		if err := CreatePrivate(ctx, l.FS, path.Join(p.stage, p.file), int64(len(p.data)), write); err != nil {
			return err
		}
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	ctx, cancel := wait.Linger(ctx)
	defer cancel()

	var failure error
	for range attempts {
		if p.check != nil {
			if err := p.check(ctx); err != nil && failure == nil {
				return err
			} else if err != nil {
				return unknownOutcome{err}
			}
		}
		failure = l.tryToPublish(ctx, p)
		if failure == nil {
			return nil
		}
		// Even "exists" may come from our own first request, retried on the way.
		found, err := l.readSmallFile(ctx, path.Join(p.dir, p.file))
		if err != nil {
			continue
		}
		if !bytes.Equal(found, p.data) {
			return ErrTaken
		}
		// It may have been the sync after the rename that failed.
		if l.syncParent(ctx, p.dir) == nil {
			return nil
		}
	}
	return unknownOutcome{failure}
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
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return l.publishSmall(ctx, publication{stage: stage, dir: dir, file: format.RecordFile, data: data})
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
func CreatePrivate(ctx context.Context, fsys fs.FS, name string, sizeHint int64, write func(io.Writer) error) error {
	for try := 1; ; try++ {
		err := fsys.Create(ctx, name, sizeHint, write)
		if !errors.Is(err, fs.ErrExist) || try == attempts {
			return err
		}
		if err := fsys.Remove(ctx, name); err != nil {
			return err
		}
	}
}

// Discard removes a folder. Where there is rename it vanishes in one step, so that
// half of it is never taken for damage or published.
func Discard(ctx context.Context, fsys fs.FS, dir string) error {
	dirFS, ok := fsys.(fs.DirFS)
	if !ok {
		return fsys.Remove(ctx, dir)
	}
	trash := format.TrashPrefix + uuid.NewString()
	if err := dirFS.Rename(ctx, dir, trash); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return fsys.Remove(ctx, trash)
}

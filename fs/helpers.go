package fs

import (
	"context"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"path"
	"strings"
)

// ReadFile returns a file's contents.
func ReadFile(ctx context.Context, fsys FS, name string) ([]byte, error) {
	r, err := fsys.Open(ctx, name, 0, -1)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// WriteFile creates a file holding data. It fails with ErrExist if there is one.
// If fsys has a WriteFile method, that does the work.
func WriteFile(ctx context.Context, fsys FS, name string, data []byte) error {
	if whole, ok := fsys.(fileWriter); ok {
		return whole.WriteFile(ctx, name, data)
	}
	return fsys.Create(ctx, name, int64(len(data)), func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

type fileWriter interface {
	WriteFile(ctx context.Context, name string, data []byte) error
}

// AbortUploads discards what killed writers had sent of the files for which
// isAbandoned reports true. S3 stores and bills such parts without listing them.
// It does nothing unless fsys has an AbortUploads method.
func AbortUploads(ctx context.Context, fsys FS, isAbandoned func(name string) bool) error {
	if uploads, ok := fsys.(uploadAborter); ok {
		return uploads.AbortUploads(ctx, isAbandoned)
	}
	return nil
}

type uploadAborter interface {
	AbortUploads(ctx context.Context, isAbandoned func(name string) bool) error
}

// ReadRate returns how many reads of one file the store serves a second before it throttles
// them. Ranks that poll stay below that. It is 0, for unknown, unless fsys has a ReadRate method.
func ReadRate(fsys FS) int {
	if limited, ok := fsys.(readLimiter); ok {
		return limited.ReadRate()
	}
	return 0
}

type readLimiter interface{ ReadRate() int }

// Touch creates an empty file, and leaves an existing one unchanged.
func Touch(ctx context.Context, fsys FS, name string) error {
	if err := WriteFile(ctx, fsys, name, nil); !errors.Is(err, ErrExist) {
		return err
	}
	return nil
}

// Exists reports whether name is a file or folder. An outage is an error, not absence.
func Exists(ctx context.Context, fsys FS, name string) (bool, error) {
	_, err := fsys.Stat(ctx, name)
	if errors.Is(err, ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// IsFile reports whether name exists and is a file.
func IsFile(ctx context.Context, fsys FS, name string) (bool, error) {
	return isKind(ctx, fsys, name, false)
}

// IsDir reports whether name exists and is a folder.
func IsDir(ctx context.Context, fsys FS, name string) (bool, error) {
	return isKind(ctx, fsys, name, true)
}

func isKind(ctx context.Context, fsys FS, name string, dir bool) (bool, error) {
	entry, err := fsys.Stat(ctx, name)
	if errors.Is(err, ErrNotExist) {
		return false, nil
	}
	return err == nil && entry.IsDir == dir, err
}

// ListNames returns the sorted names of a folder's subfolders and of its files.
func ListNames(ctx context.Context, fsys FS, dir string) (dirs, files []string, err error) {
	entries, err := fsys.List(ctx, dir)
	for _, entry := range entries {
		if entry.IsDir {
			dirs = append(dirs, entry.Name)
		} else {
			files = append(files, entry.Name)
		}
	}
	return dirs, files, err
}

// Mkdir makes a folder and its parents. An object store has nothing to make, so
// there it only checks that no file has the name.
func Mkdir(ctx context.Context, fsys FS, dir string) error {
	if dirFS, ok := fsys.(DirFS); ok {
		return dirFS.Mkdir(ctx, dir)
	}
	isFile, err := IsFile(ctx, fsys, dir)
	if isFile {
		return &iofs.PathError{Op: "mkdir", Path: dir, Err: ErrExist}
	}
	return err
}

// Walk calls visit for everything below dir, folders before their contents. The
// names it passes are relative to the root of fsys. It stops at the first error.
func Walk(ctx context.Context, fsys FS, dir string, visit func(name string, entry Entry) error) error {
	entries, err := fsys.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name)
		if err := visit(name, entry); err != nil {
			return err
		}
		if entry.IsDir {
			if err := Walk(ctx, fsys, name, visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// Move gives a file or tree a new name. It fails with ErrNotExist if from is
// missing and with ErrExist if to is taken. On an object store it copies and then
// removes, so a failure can leave both names but never neither.
func Move(ctx context.Context, fsys FS, from, to string) error {
	if _, err := fsys.Stat(ctx, from); err != nil {
		return err
	}
	if taken, err := Exists(ctx, fsys, to); err != nil {
		return err
	} else if taken {
		return &iofs.PathError{Op: "move to", Path: to, Err: ErrExist}
	}
	if from == "." || strings.HasPrefix(to, from+"/") {
		return fmt.Errorf("move %s into itself: %w", from, ErrInvalid)
	}
	if dirFS, ok := fsys.(DirFS); ok {
		return dirFS.Rename(ctx, from, to)
	}
	if err := Copy(ctx, fsys, from, fsys, to); err != nil {
		return err
	}
	return fsys.Remove(ctx, from)
}

package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"github.com/ckpt/ckpt/internal/wait"
)

// A LocalFS is a folder on a mounted disk. Large transfers use direct I/O where
// the filesystem takes it; elsewhere only sequential writes are needed.
//
// If the root is, or lies below, a broken symbolic link, every method fails with
// an error that names the link and does not match [ErrNotExist]. NFS's ESTALE
// matches ErrNotExist once the name is found to be gone.
type LocalFS struct {
	root string
	// refusal fails every call, if the root is a URL.
	refusal error
	// isBatch leaves the syncs to SyncTogether.
	isBatch bool
	entries *newEntries

	// Tests replace these, to see the order of syncs and to answer as NFS does.
	sync       func(*os.File) error
	syncAll    func(*os.File) error
	openFile   func(string, int, os.FileMode) (*os.File, error)
	readAt     func(*os.File, []byte, int64) (int, error)
	readDirect func(*os.File, []byte, int64) (int, error)
	stat       func(string) (os.FileInfo, error)
	readDir    func(string) ([]os.DirEntry, error)
}

var _ DirFS = (*LocalFS)(nil)

// urlStart also matches a store's URL that filepath.Join has left with one slash.
var urlStart = regexp.MustCompile(`^\s*(?i:([a-z][a-z0-9+.-]*)://|(s3a?|gs|azblob|hdfs|file|https?):/)`)

// Local returns the folder at root, which the first write creates.
//
// If root is a URL, every method fails with [ErrInvalid]: taken as a path, it would keep
// checkpoints on a disk that goes away with the job.
func Local(root string) *LocalFS {
	var refusal error
	path := filepath.Clean(root)
	if match := urlStart.FindStringSubmatch(root); match != nil {
		path = match[1] + match[2] + "://..." // the rest may hold a secret
		refusal = fmt.Errorf("%s is a URL and not a local folder; open it with fsurl.Open, or start a path that resembles one with ./: %w", path, ErrInvalid)
	}
	return &LocalFS{
		root: path, refusal: refusal, entries: new(newEntries),
		sync: (*os.File).Sync, syncAll: syncFilesystem,
		openFile: os.OpenFile, readAt: (*os.File).ReadAt, readDirect: readDirect, stat: os.Stat, readDir: os.ReadDir,
	}
}

// String returns the root's path.
func (l *LocalFS) String() string { return l.root }

func (l *LocalFS) resolve(ctx context.Context, name string) (string, error) {
	if err := cmp.Or(l.refusal, ctx.Err()); err != nil {
		return "", err
	}
	return filepath.Join(l.root, name), CheckName(name)
}

// Create implements [FS].
func (l *LocalFS) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return l.explainAbsence(err)
	}
	entry := l.entries.add(filepath.Dir(path))
	defer l.entries.forget(entry)
	w := &localWriter{ctx: ctx, file: file, sizeHint: sizeHint}
	err = write(w)
	if w.started {
		defer wait.Working(ctx)()
	}
	err = w.finish(err)
	if err == nil && !l.isBatch {
		err = l.sync(file)
	}
	err = errors.Join(err, file.Close())
	if err != nil {
		_ = os.Remove(path) // the first error is the one that explains
		return err
	}
	return l.entries.makeDurable(entry, l.syncDir)
}

// Open implements [FS]. A named pipe, socket or device fails at once, with an error
// that matches syscall.EBADMSG.
func (l *LocalFS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	if offset < 0 {
		return nil, &os.PathError{Op: "open at negative offset", Path: path, Err: ErrInvalid}
	}
	file, end, err := l.openRegular(path)
	if err != nil {
		return nil, err
	}
	if length >= 0 && length < end-offset {
		end = offset + length
	}
	return newLocalReader(ctx, l, file, offset, end), nil
}

// Stat implements [FS]. It follows symbolic links.
func (l *LocalFS) Stat(ctx context.Context, name string) (Entry, error) {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return Entry{}, err
	}
	var info os.FileInfo
	err = l.lookUp(func() error {
		info, err = l.stat(path)
		return err
	})
	if err != nil {
		return Entry{}, err
	}
	if info.IsDir() {
		return Entry{Name: filepath.Base(name), IsDir: true}, nil
	}
	return Entry{Name: filepath.Base(name), Size: info.Size()}, nil
}

// List implements [FS]. It follows symbolic links, and lists a broken one as an
// empty file.
func (l *LocalFS) List(ctx context.Context, dir string) ([]Entry, error) {
	path, err := l.resolve(ctx, dir)
	if err != nil {
		return nil, err
	}
	var children []os.DirEntry
	err = l.lookUp(func() error {
		children, err = l.readDir(path)
		return err
	})
	if errors.Is(err, ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(children))
	for _, child := range children {
		entry := Entry{Name: child.Name(), IsDir: true}
		if !child.IsDir() {
			entry, err = l.Stat(ctx, filepath.Join(dir, child.Name()))
			switch {
			case err == nil:
			case child.Type() == os.ModeSymlink:
				entry = Entry{Name: child.Name()}
			case errors.Is(err, ErrNotExist):
				continue // removed since the listing
			default:
				return nil, err
			}
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// removePasses bounds a Remove's race with a writer that never stops.
const removePasses = 100

// Remove implements [FS]. It also removes what appears in the tree meanwhile.
func (l *LocalFS) Remove(ctx context.Context, name string) error {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return err
	}
	if err := l.checkRootLinks(); err != nil {
		return err
	}
	if err := removeTree(ctx, path); err != nil {
		return err
	}
	return l.syncDirIfPresent(filepath.Dir(path))
}

func removeTree(ctx context.Context, path string) error {
	// os.RemoveAll would open the parent, and wait for ever if that is a named pipe.
	if _, err := os.Lstat(path); errors.Is(err, syscall.ENOTDIR) {
		return err
	}
	for pass := 1; ; pass++ {
		err := os.RemoveAll(path)
		raced := errors.Is(err, ErrExist) || errors.Is(err, syscall.ESTALE) // ENOTEMPTY matches ErrExist
		if !raced || pass == removePasses {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

// Mkdir implements [DirFS].
func (l *LocalFS) Mkdir(ctx context.Context, dir string) error {
	path, err := l.resolve(ctx, dir)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(path); err != nil {
		return err
	}
	return l.syncDir(path)
}

// Rename implements [DirFS].
func (l *LocalFS) Rename(ctx context.Context, from, to string) error {
	source, err := l.resolve(ctx, from)
	if err != nil {
		return err
	}
	target, err := l.resolve(ctx, to)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(filepath.Dir(target)); err != nil {
		return err
	}
	// os.Rename looks before it leaps; the system call alone is atomic.
	if err := syscall.Rename(source, target); err != nil {
		return l.explainAbsence(&os.LinkError{Op: "rename", Old: source, New: target, Err: err})
	}
	if err := l.syncDir(filepath.Dir(target)); err != nil {
		return err
	}
	if filepath.Dir(source) == filepath.Dir(target) {
		return nil
	}
	return l.syncDirIfPresent(filepath.Dir(source))
}

// mkdirAll syncs the parent of each folder it makes; otherwise a power cut could
// take a synced file away along with its folder.
func (l *LocalFS) mkdirAll(path string) error {
	info, err := os.Stat(path)
	switch {
	case err == nil && info.IsDir():
		return nil
	case err == nil:
		return &os.PathError{Op: "mkdir", Path: path, Err: syscall.ENOTDIR}
	case !errors.Is(err, ErrNotExist) || path == filepath.Dir(path):
		return err
	}
	if err := l.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	err = os.Mkdir(path, 0o777)
	if errors.Is(err, ErrExist) {
		err = l.checkRootLinks() // a rival's folder will do, but not a broken link
	}
	if err != nil {
		return l.explainAbsence(err)
	}
	l.shareWithGroup(path)
	return l.syncDir(filepath.Dir(path))
}

// shareWithGroup makes a new folder writable by its group if its parent is set up for
// sharing: setgid and group-writable. Otherwise one member's umask would keep the
// others from adding to the folder, or clearing it up.
func (l *LocalFS) shareWithGroup(dir string) {
	const shared = os.ModeSetgid | 0o070
	isShared := func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && info.Mode()&shared == shared
	}
	// The root counts too, as a rival may have made the parent and not shared it yet.
	if !isShared(filepath.Dir(dir)) && !isShared(l.root) {
		return
	}
	// A umask that hides the folder from the group is respected.
	if info, err := os.Stat(dir); err == nil && info.Mode()&0o070 == 0o050 {
		_ = os.Chmod(dir, info.Mode()|shared) // fails only for a rival's folder
	}
}

func (l *LocalFS) syncDir(path string) error {
	if l.isBatch {
		return nil
	}
	var dir *os.File
	err := l.lookUp(func() (err error) {
		dir, err = os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
		return err
	})
	if err != nil {
		return fmt.Errorf("sync folder: %w", err)
	}
	err = l.sync(dir)
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		err = nil // some network mounts have no folder sync to ask for
	}
	return errors.Join(err, dir.Close())
}

func (l *LocalFS) syncDirIfPresent(path string) error {
	if err := l.syncDir(path); !errors.Is(err, ErrNotExist) {
		return err
	}
	return nil
}

// Package hdfs stores files in HDFS. It speaks the wire protocol itself and
// needs no JVM.
//
// [Open] reads the same configuration as Hadoop's own tools, follows a NameNode
// failover, and logs in with Kerberos where the cluster asks for it. Every block
// is synced to disk on its DataNodes before [FS.Create] returns.
//
// An FS tries each operation once and marks the errors that may pass. Wrap it
// in [fs.Retry] to ride out a failover or a lost DataNode.
package hdfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	iofs "io/fs"
	"net/url"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/ckpt/ckpt/fs"
)

// Options override what [Open] takes from the environment.
type Options struct {
	// ConfDir holds core-site.xml and hdfs-site.xml. The default is
	// $HADOOP_CONF_DIR, then $HADOOP_HOME/etc/hadoop, $HADOOP_HOME/conf and
	// /etc/hadoop/conf. A host:port URL needs no configuration.
	ConfDir string

	// User is who to act as on a cluster without Kerberos. The default is the
	// URL's user, then $HADOOP_USER_NAME, then the owner of this process.
	User string

	// Keytab is the file to log in with on a cluster with Kerberos. The default
	// is $KRB5_CLIENT_KTNAME; without either, the ticket cache is used.
	Keytab string

	// Principal picks an identity from the keytab. The default is its first.
	Principal string

	// Timeout is how long a server may stay silent before a call fails. It does
	// not limit a transfer that is moving. The default is one minute.
	Timeout time.Duration

	dial dialFunc // lets tests come between the client and every server
}

// An FS is a folder in HDFS. It is safe for concurrent use.
//
// HDFS cannot hold a name that has a colon or is not UTF-8, nor an element
// called ".snapshot". Such names fail with [fs.ErrInvalid].
type FS struct {
	root     url.URL
	settings settings
	sessions *pool
	shunned  shunnedNodes
}

var _ fs.DirFS = (*FS)(nil)

// Open connects to the folder that rawURL names, which need not exist yet:
//
//	hdfs://host:port/path    one NameNode; the port defaults to 8020
//	hdfs://nameservice/path  the NameNodes that the configuration lists
//	hdfs:///path             those of fs.defaultFS
//
// It fails unless an active NameNode answers, and refuses a folder that is
// erasure-coded. ctx covers only this call.
//
// A ConfDir or HADOOP_CONF_DIR with no configuration in it is an error. In the files, <final>
// is obeyed, XIncludes of local files are followed, and ${property}, ${env.NAME} and
// ${env.NAME:-default} are expanded. Replication and block size default to the NameNode's, and
// the umask to 022. The key provider's path is used only if the NameNode names no key server.
//
// krb5.conf is read as MIT Kerberos reads it: include and includedir are followed, and the
// first of two settings wins. Without KRB5CCNAME, the ticket cache is default_ccache_name or
// /tmp/krb5cc_UID. The keytab or cache is reread for each new connection. Refused credentials
// are a permission error, and an unreachable KDC is transient. ctx does not interrupt an
// exchange with the KDC, which times out after a few seconds. File contents follow
// dfs.data.transfer.protection in both directions.
func Open(ctx context.Context, rawURL string, opts Options) (*FS, error) {
	root, user, err := parseURL(rawURL)
	if err != nil {
		return nil, fmt.Errorf("open HDFS: %w", err)
	}
	opts.User = cmp.Or(opts.User, user)
	settings, err := loadSettings(root.Host, opts)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", &root, err)
	}
	f := &FS{root: root, settings: settings, sessions: newPool(settings)}
	if err := f.do(ctx, "open", ".", checkRoot); err != nil {
		f.sessions.close()
		// A NameNode that turns a client away may hang up before its reason is read.
		if settings.kerberos == nil && strings.Contains(err.Error(), errHungUp.Error()) {
			err = fmt.Errorf("%w; check that this is a NameNode's RPC port, and %s", err, kerberosHint)
		}
		return nil, err
	}
	return f, nil
}

// parseURL splits a URL into its user and the rest. Its errors never quote the
// URL, which may hold a password.
func parseURL(rawURL string) (root url.URL, user string, err error) {
	u, err := url.Parse(rawURL)
	if err != nil || u.Scheme != "hdfs" || !path.IsAbs(cmp.Or(u.Path, u.Opaque, "/")) {
		return root, "", errors.New("the URL must look like hdfs://host:port/path or hdfs://nameservice/path")
	}
	if _, ok := u.User.Password(); ok {
		return root, "", errors.New("the URL has a password, which HDFS does not use")
	}
	if strings.ContainsAny(rawURL, "?#") {
		return root, "", errors.New("the URL takes no query or fragment; in a path, write ? as %3F and # as %23")
	}
	root = url.URL{Scheme: u.Scheme, Host: u.Host, Path: path.Join("/", u.Path)}
	return root, u.User.Username(), nil
}

// Close interrupts calls in progress and releases every connection. Closing
// again does nothing.
func (f *FS) Close() error {
	f.sessions.close()
	return nil
}

// String returns the root's URL.
func (f *FS) String() string { return f.root.String() }

// Stat implements [fs.FS]. The size of a file that is still being written
// leaves out its last block.
func (f *FS) Stat(ctx context.Context, name string) (entry fs.Entry, err error) {
	err = f.do(ctx, "stat", name, func(s *session, target string) error {
		info, err := s.client.Stat(target)
		if err == nil {
			entry = entryOf(info)
		}
		return err
	})
	return entry, err
}

// List implements [fs.FS].
func (f *FS) List(ctx context.Context, dir string) (entries []fs.Entry, err error) {
	err = f.do(ctx, "list", dir, func(s *session, target string) error {
		folder, err := s.client.Open(target)
		if err != nil {
			return ignoreMissing(err)
		}
		defer folder.Close()
		if !folder.Stat().IsDir() {
			return syscall.ENOTDIR
		}
		infos, err := folder.Readdir(0)
		for _, info := range infos {
			entries = append(entries, entryOf(info))
		}
		return ignoreMissing(err)
	})
	// The NameNode compares names as signed bytes.
	slices.SortFunc(entries, func(a, b fs.Entry) int { return strings.Compare(a.Name, b.Name) })
	return entries, err
}

// Remove implements [fs.FS]. Nothing goes to the trash.
func (f *FS) Remove(ctx context.Context, name string) error {
	return f.do(ctx, "remove", name, func(s *session, target string) error {
		return s.client.RemoveAll(target)
	})
}

// Mkdir implements [fs.DirFS].
func (f *FS) Mkdir(ctx context.Context, dir string) error {
	return f.do(ctx, "mkdir", dir, f.mkdir)
}

func (f *FS) mkdir(s *session, target string) error {
	err := s.client.MkdirAll(target, 0o777&^f.settings.umask)
	if errors.Is(err, fs.ErrExist) {
		return syscall.ENOTDIR
	}
	return err
}

// Rename implements [fs.DirFS]. If the reply is lost, the rename may have
// happened although an error is returned.
func (f *FS) Rename(ctx context.Context, from, to string) error {
	target, err := f.resolve(to)
	if err != nil {
		return f.pathError("rename to", to, err)
	}
	return f.do(ctx, "rename", from, func(s *session, source string) error {
		err := s.client.Rename(source, target)
		if errors.Is(err, fs.ErrNotExist) {
			// Either the source or the target's parent is missing.
			if _, err := s.client.Stat(source); err != nil {
				return err
			}
			if err := f.mkdir(s, path.Dir(target)); err != nil {
				return err
			}
			err = s.client.Rename(source, target)
		}
		if isOccupied(err) {
			return fmt.Errorf("to %s: %w", target, fs.ErrExist)
		}
		return err
	})
}

// do runs one operation on name in a session of its own.
func (f *FS) do(ctx context.Context, op, name string, call func(s *session, target string) error) error {
	s, target, err := f.begin(ctx, name)
	if err == nil {
		defer s.release()
		err = s.explain(call(s, target))
	}
	return f.pathError(op, name, err)
}

// begin resolves name and borrows a session, which the caller must release.
func (f *FS) begin(ctx context.Context, name string) (s *session, target string, err error) {
	target, err = f.resolve(name)
	if err != nil {
		return nil, "", err
	}
	s, err = f.sessions.borrow(ctx)
	return s, target, err
}

// resolve returns name's absolute path. It refuses what the NameNode would
// refuse, and bytes that are not UTF-8, which the NameNode would replace and so
// turn two names into one.
func (f *FS) resolve(name string) (string, error) {
	if err := fs.CheckName(name); err != nil {
		return "", fs.ErrInvalid
	}
	target := path.Join(f.root.Path, name)
	if strings.Contains(target, ":") || !utf8.ValidString(target) || path.Base(target) == ".snapshot" {
		return "", fmt.Errorf("%w: HDFS names are UTF-8, have no colon and are not .snapshot", fs.ErrInvalid)
	}
	return target, nil
}

func (f *FS) pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	location := f.root
	location.Path = strings.TrimSuffix(location.Path, "/") + "/" + name
	return &iofs.PathError{Op: op, Path: strings.TrimSuffix(location.String(), "/."), Err: err}
}

func entryOf(info iofs.FileInfo) fs.Entry {
	return fs.Entry{Name: info.Name(), Size: info.Size(), IsDir: info.IsDir()}
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

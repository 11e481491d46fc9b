package fsurl_test

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/retryhook"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestRetriesAreLogged(t *testing.T) {
	address, _ := busyServer(t)
	var log bytes.Buffer
	ctx := retryhook.WithLogger(t.Context(), slog.New(slog.NewTextHandler(&log, nil)))
	_, err := open(t, "s3://bucket/a?retry_timeout=200ms").List(ctx, ".")
	require.True(t, fs.IsTransient(err))
	require.Contains(t, log.String(), "SlowDown")

	proxy := faultproxy.NewTCP(t, address, faultproxy.Link{})
	proxy.SetDown(true)
	_, _, err = fsurl.Open(ctx, "hdfs://"+proxy.Addr()+"/a?retry_timeout=200ms")
	require.True(t, fs.IsTransient(err))
	require.Equal(t, 2, strings.Count(log.String(), "msg=retrying"))
}

// behindProxy returns a fresh remote root that is reached through a proxy.
func behindProxy(t *testing.T, variable string) (string, *faultproxy.TCP) {
	root, err := url.Parse(testenv.Remote(t, variable))
	require.NoError(t, err)
	if root.Scheme == "hdfs" {
		proxy := faultproxy.NewTCP(t, root.Host, faultproxy.Link{})
		root.Host = proxy.Addr()
		return root.String(), proxy
	}
	query := root.Query()
	proxy := faultproxy.NewTCP(t, strings.TrimPrefix(query.Get("endpoint"), "http://"), faultproxy.Link{})
	query.Set("endpoint", "http://"+proxy.Addr())
	root.RawQuery = query.Encode()
	return root.String(), proxy
}

func TestADeadlineBoundsEveryCallInAnOutage(t *testing.T) {
	const (
		deadline = 200 * time.Millisecond
		// Without the deadline, a call takes a minute or more.
		slack = 15 * time.Second
	)
	outages := map[string]func(*faultproxy.TCP, bool){"down": (*faultproxy.TCP).SetDown, "silent": (*faultproxy.TCP).SetSilent}
	for _, variable := range []string{"CKPT_TEST_S3", "CKPT_TEST_HDFS"} {
		for outage, setOutage := range outages {
			t.Run(variable+"/"+outage, func(t *testing.T) {
				t.Parallel()
				root, proxy := behindProxy(t, variable)
				fsys := open(t, root)
				requireBounded := func(name string, call func(context.Context) error) {
					ctx, cancel := context.WithTimeout(t.Context(), deadline)
					defer cancel()
					start := time.Now()
					require.ErrorIs(t, call(ctx), context.DeadlineExceeded, name)
					t.Log(name, time.Since(start))
					require.Less(t, time.Since(start), deadline+slack, name)
				}

				requireBounded("Create, midway", func(ctx context.Context) error {
					return fsys.Create(ctx, "begun", 0, func(w io.Writer) error {
						setOutage(proxy, true)
						_, err := w.Write(make([]byte, 9<<20)) // more than one part
						return err
					})
				})
				setOutage(proxy, true)
				for name, call := range map[string]func(context.Context) error{
					"Create": func(ctx context.Context) error { return fs.Touch(ctx, fsys, "f") },
					"Open":   func(ctx context.Context) error { _, err := fs.ReadFile(ctx, fsys, "f"); return err },
					"Stat":   func(ctx context.Context) error { _, err := fsys.Stat(ctx, "f"); return err },
					"List":   func(ctx context.Context) error { _, err := fsys.List(ctx, "."); return err },
					"Remove": func(ctx context.Context) error { return fsys.Remove(ctx, "f") },
				} {
					requireBounded(name, call)
				}
				if dirs, ok := fsys.(fs.DirFS); ok {
					requireBounded("Mkdir", func(ctx context.Context) error { return dirs.Mkdir(ctx, "d") })
					requireBounded("Rename", func(ctx context.Context) error { return dirs.Rename(ctx, "d", "e") })
					requireBounded("connect", func(ctx context.Context) error { _, _, err := fsurl.Open(ctx, root); return err })
				}
			})
		}
	}
}

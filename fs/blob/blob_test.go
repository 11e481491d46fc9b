package blob_test

import (
	"context"
	"fmt"
	"io"
	"net/url"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/memblob"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/fsurl"
)

// siteOpener stands for the driver of a site's own store, site://.
type siteOpener struct{}

func init() { cdk.DefaultURLMux().RegisterBucket("site", siteOpener{}) }

func (siteOpener) OpenBucketURL(_ context.Context, u *url.URL) (*cdk.Bucket, error) {
	if u.Host != "store" || u.Path != "" || u.Query().Has("retry_timeout") {
		return nil, fmt.Errorf("cannot open %v, or %q: no", u, u)
	}
	return memblob.OpenBucket(&memblob.Options{NoMD5: true}), nil
}

func openSite(t *testing.T) fs.FS {
	fsys, closeFS, err := fsurl.Open(t.Context(), "site://user:hunter2@store/runs/a?retry_timeout=1s&token=hunter2")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, closeFS()) })
	return fsys
}

func TestOwnSchemeConformance(t *testing.T) {
	fstest.TestFS(t, openSite)
	require.NotImplements(t, (*fs.DirFS)(nil), openSite(t))
	require.Equal(t, "site://store/runs/a", openSite(t).String())
}

func TestNamesThatStoresMangleAreRefused(t *testing.T) {
	for _, name := range []string{"a\nb", "\xff", "."} {
		require.ErrorIs(t, openSite(t).Create(t.Context(), name, 0, func(io.Writer) error { return nil }), fs.ErrInvalid, "%q", name)
	}
}

func TestBadURLsAreExplainedWithoutSecrets(t *testing.T) {
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
	t.Setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_REGION", "")
	t.Setenv("AWS_DEFAULT_REGION", "")
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	for rawURL, want := range map[string]string{
		"s3://key:hunter2@bucket/a":                         "takes no credentials",
		"s3://key:hunter2/x@bucket/a":                       "malformed",
		"s3://key:12/hunter2@bucket/a":                      "looks like s3://bucket/prefix",
		"s3://bucket/a?endpoint=http://k:hunter2@127.0.0.1": "takes no credentials",
		"s3://bucket/a?endpoint=127.0.0.1:9000":             "endpoint looks like",
		"s3://bucket/a?secret_key=hunter2 hunter2":          `unknown query parameter "secret_key"`,
		"s3://bucket/a?region=x;secret_key=hunter2":         "malformed query",
		"s3://bucket/a?use_path_style=maybe":                "use_path_style",
		"s3://bucket?prefix=a/":                             "as the URL's path",
		"s3://127.0.0.1:9000/bucket":                        "?endpoint=",
		"s3://bucket/a":                                     "set AWS_REGION",
		"s3:///a":                                           "looks like s3://bucket/prefix",
		"s3:bucket":                                         "scheme://bucket/prefix",
		"s3://bucket/a/../b":                                "in full",
		"s3://bucket/runs?region=eu-west-1/exp1":            "region runs on into a path",
		"s3://bucket/runs?profile=a?region=b":               "profile runs on",
		"s3://bucket/a#1":                                   "%23",
		"site://user:hunter2@elsewhere/a?token=hunter2":     `cannot open site://elsewhere`,
		"unlinked://user:hunter2@elsewhere/a?token=hunter2": "no driver registered",
	} {
		_, err := blob.Open(t.Context(), rawURL, blob.Options{})
		require.ErrorContains(t, err, want, rawURL)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

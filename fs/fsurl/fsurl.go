// Package fsurl opens the store that a path or URL names. It links every driver;
// a program that needs only one store is smaller without it. The build tag
// ckpt_slim leaves out the drivers for Google Cloud Storage and Azure.
package fsurl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	cdk "gocloud.dev/blob"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
	"github.com/ckpt/ckpt/fs/hdfs"
)

const (
	retryParameter = "retry_timeout"
	retryVariable  = "CKPT_RETRY_TIMEOUT"
)

// Open returns the store at root, and a function that releases it:
//
//	runs/exp1, file:///data/runs/exp1    local disk
//	hdfs://namenode:8020/runs/exp1       see [hdfs.Open]
//	s3://bucket/runs/exp1                see [blob.Open], also for gs:// and azblob://
//	scheme://bucket/runs/exp1            any gocloud.dev/blob driver that is linked in
//
// Remote stores are wrapped in [fs.Retry]. The URL parameter retry_timeout, or else
// the variable CKPT_RETRY_TIMEOUT, says for how long, as in "30s"; "0" turns
// retries off. No error repeats a URL's password or query. ctx covers only this call.
//
// A path is taken literally, and doubled slashes count as one. A root that resembles a URL but
// is not a valid one, such as s3:/bucket, is refused; put ./ before a local path of that
// shape. So is a URL with a folder or quotes in front of it, or a path after its query.
func Open(ctx context.Context, root string) (fsys fs.FS, closeFS func() error, err error) {
	u, err := parse(root)
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %w", err, fs.ErrInvalid)
	}
	if u.Scheme == "file" {
		return fs.Local(u.Path), func() error { return nil }, nil
	}
	retry, err := takeRetryOptions(u)
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %w", err, fs.ErrInvalid)
	}

	var remote interface {
		fs.FS
		io.Closer
	}
	err = retry.Do(ctx, func() (err error) {
		if u.Scheme == "hdfs" {
			remote, err = hdfs.Open(ctx, u.String(), hdfs.Options{})
		} else {
			remote, err = blob.Open(ctx, u.String(), blob.Options{})
		}
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	return fs.Retry(remote, retry), remote.Close, nil
}

// urlStart matches what was meant as a URL, even with a slip in its "://".
var urlStart = regexp.MustCompile(`^\s*([a-zA-Z][a-zA-Z0-9+.-]*)(:/*|//)`)

// parse returns root as a URL with a known scheme. A mistyped URL is refused: taken
// as a path, it would keep checkpoints on a disk that goes away with the job.
func parse(root string) (*url.URL, error) {
	if root == "" {
		return nil, errors.New("the root is empty")
	}
	var scheme, separator string
	if match := urlStart.FindStringSubmatch(root); match != nil {
		scheme, separator = strings.ToLower(match[1]), match[2]
	}
	known := slices.Contains(schemes(), scheme)
	switch {
	case hasInnerURL(root):
		return nil, errors.New("the root has a URL inside it; remove the quotes or the path in front of it")
	case !known && strings.HasPrefix(separator, ":/"):
		return nil, fmt.Errorf("unknown scheme %q; this program knows %s", scheme, strings.Join(schemes(), ", "))
	case !known:
		return &url.URL{Scheme: "file", Path: root}, nil
	case !strings.HasPrefix(separator, "://"):
		return nil, fmt.Errorf("a URL starts with %s://, and a local path that resembles one with ./", scheme)
	}

	u, err := url.Parse(strings.TrimSpace(root))
	switch {
	case err != nil:
		// The parser's message quotes the URL, which may hold a secret.
		return nil, fmt.Errorf("malformed %s:// URL; check its host and port, and write '%%' as %%25", scheme)
	case scheme == "file" && (u.Host != "" && u.Host != "localhost" || u.User != nil || u.Path == ""):
		return nil, errors.New("a file URL has three slashes and an absolute path, as in file:///data/runs")
	case scheme == "file" && strings.ContainsAny(root, "?#"):
		return nil, errors.New("write '?' as %3F and '#' as %23 in a file URL")
	}
	return u, nil
}

var innerURL = regexp.MustCompile(`[/"'=]([a-z0-9]+)://`)

// hasInnerURL finds what a script makes by quoting a URL twice, or by joining it to a
// folder. A root that starts with "./" is a path, whatever it holds.
func hasInnerURL(root string) bool {
	beforeQuery, _, _ := strings.Cut(root, "?")
	match := innerURL.FindStringSubmatch(beforeQuery)
	return match != nil && slices.Contains(schemes(), match[1]) && !strings.HasPrefix(root, "./")
}

func schemes() []string {
	all := append(cdk.DefaultURLMux().BucketSchemes(), "file", "hdfs", "s3a")
	slices.Sort(all)
	return slices.Compact(all)
}

// takeRetryOptions removes the retry parameter from u, since drivers refuse it.
func takeRetryOptions(u *url.URL) (fs.RetryOptions, error) {
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return fs.RetryOptions{}, errors.New("malformed query in the URL; separate parameters with '&'")
	}
	source, text := retryVariable, os.Getenv(retryVariable)
	if query.Has(retryParameter) {
		source, text = retryParameter, query.Get(retryParameter)
		query.Del(retryParameter)
		u.RawQuery = query.Encode()
	}
	if text == "" {
		return fs.RetryOptions{}, nil
	}
	timeout, err := time.ParseDuration(text)
	if err != nil || timeout < 0 {
		return fs.RetryOptions{}, fmt.Errorf("%s must be a duration such as 30s or 5m, with nothing after it", source)
	}
	return fs.RetryOptions{Timeout: cmp.Or(timeout, -1)}, nil
}

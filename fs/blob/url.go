package blob

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"

	"github.com/ckpt/ckpt/fs"
)

// Open returns the FS that a URL names:
//
//	s3://bucket/prefix?region=eu-west-1
//	s3://bucket/prefix?endpoint=http://host:9000&use_path_style=true
//	s3a://bucket/prefix       the same as s3://
//	scheme://bucket/prefix    any scheme registered with [cdk.DefaultURLMux]
//
// The driver gets the URL without its path, which becomes the key prefix. S3
// credentials come from the AWS SDK's usual chain, and Open fails if that has
// none. It does not check that the bucket exists. ctx covers only this call.
func Open(ctx context.Context, rawURL string, opts Options) (*FS, error) {
	u, err := url.Parse(rawURL)
	if err != nil {
		// The parser's message quotes the URL, which may hold a secret.
		return nil, fmt.Errorf("malformed bucket URL: %w", fs.ErrInvalid)
	}
	if u.Scheme == "s3a" { // Hadoop's name for the same buckets
		u.Scheme = s3blob.Scheme
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("malformed query in a bucket URL: %w", fs.ErrInvalid)
	}
	if err := checkURL(u, query); err != nil {
		return nil, fmt.Errorf("%w: %w", err, fs.ErrInvalid)
	}
	prefix := strings.Trim(u.Path, "/")
	name := (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: strings.TrimSuffix("/"+prefix, "/")}).String()
	if prefix != "" {
		if err := checkName(prefix); err != nil {
			return nil, fmt.Errorf("open %s: %w", name, err)
		}
	}

	// Drivers ignore a path, which would put every run at the top of the bucket.
	bucket, err := openBucket(ctx, url.URL{Scheme: u.Scheme, User: u.User, Host: u.Host, RawQuery: query.Encode()})
	if err != nil {
		return nil, fmt.Errorf("open %s: %s", name, urlSecrets.ReplaceAllString(err.Error(), "$1$2"))
	}
	if prefix != "" {
		bucket = cdk.PrefixedBucket(bucket, prefix+"/")
	}
	return New(ctx, bucket, name, opts)
}

func openBucket(ctx context.Context, u url.URL) (*cdk.Bucket, error) {
	if u.Scheme == s3blob.Scheme {
		return openS3(ctx, u)
	}
	return cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
}

// urlSecrets matches a URL in a driver's message, and captures what is neither
// user information nor query.
var urlSecrets = regexp.MustCompile(`(\w:(?://)?)(?:[^\s/?]*@)?([^\s?@]*)(?:\?[^\s"]*[^\s":])?`)

// checkURL refuses what would be misread, without repeating any of it.
func checkURL(u *url.URL, query url.Values) error {
	switch {
	case u.Opaque != "":
		return errors.New("a bucket URL looks like scheme://bucket/prefix")
	case u.Fragment != "":
		return errors.New("write '#' as %23 in a bucket URL")
	case query.Has("prefix") || query.Has("key"):
		return errors.New("give the prefix as the URL's path, not as a parameter")
	case u.Scheme != s3blob.Scheme:
		return nil
	}
	endpoint, err := url.Parse(query.Get("endpoint"))
	switch {
	case query.Has("endpoint") && (err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https"):
		return errors.New("an S3 endpoint looks like https://host:port")
	case u.User != nil || endpoint.User != nil:
		return errors.New("an S3 URL takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
	case u.Host == "" || strings.Contains(u.Host, ":"):
		return errors.New("an S3 URL looks like s3://bucket/prefix, and names a server with ?endpoint=https://host:port")
	}
	return nil
}

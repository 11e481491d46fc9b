package blob

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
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
//	gs://bucket/prefix
//	azblob://container/prefix?storage_account=name
//	scheme://bucket/prefix    any scheme registered with [cdk.DefaultURLMux]
//
// The driver gets the URL without its path, which becomes the key prefix. Credentials
// come from each SDK's usual chain. Open does not check that the bucket exists. ctx
// covers only this call.
//
// On S3, an endpoint that is an IP address implies use_path_style. An unknown parameter, or
// credentials in the URL, are an error. Temporary credentials are renewed even in the middle
// of a file. A failed part of an upload is sent up to six times before its file starts over.
//
// On GCS, STORAGE_EMULATOR_HOST gets no credentials. With grpc or universe_domain, gcsblob
// makes the client, and a silent server is not timed out.
//
// On Azure, the account may also come from the connection string. Blobs have the names that
// files have on a disk. Roots that were written through azureblob, which stores % as __0x25__,
// load too.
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
	prefix := cleanPrefix(u.Path)
	name := (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: strings.TrimSuffix("/"+prefix, "/")}).String()
	if prefix != "" {
		if err := checkName(prefix); err != nil {
			return nil, fmt.Errorf("open %s: %w", name, err)
		}
	}

	// Drivers ignore a path, which would put every run at the top of the bucket.
	bucket, deleteBatch, err := openBucket(ctx, url.URL{Scheme: u.Scheme, User: u.User, Host: u.Host, RawQuery: query.Encode()}, opts)
	if err != nil {
		return nil, fmt.Errorf("open %s: %s", name, urlSecrets.ReplaceAllString(err.Error(), "$1$2"))
	}
	if prefix != "" {
		bucket = cdk.PrefixedBucket(bucket, prefix+"/")
	}
	return newFS(ctx, bucket, deleteBatch, name, opts)
}

// cleanPrefix drops what joining paths leaves behind: doubled slashes, and "./".
func cleanPrefix(path string) string {
	return strings.Join(slices.DeleteFunc(strings.Split(path, "/"), func(name string) bool { return name == "" || name == "." }), "/")
}

func openBucket(ctx context.Context, u url.URL, opts Options) (*cdk.Bucket, batchDelete, error) {
	if u.Scheme == s3blob.Scheme {
		bucket, err := openS3(ctx, u)
		return bucket, nil, err
	}
	return openOther(ctx, u, opts.timeout())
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
	case slices.Contains(strings.Split(u.Path, "/"), ".."):
		return errors.New("a bucket has no \"..\"; give the prefix in full")
	}
	provider, isKnown := providers[u.Scheme]
	if !isKnown {
		return nil
	}
	endpoint, err := url.Parse(query.Get("endpoint"))
	switch {
	case query.Has("endpoint") && (err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https"):
		return errors.New("an endpoint looks like https://host:port")
	case u.User != nil || endpoint.User != nil || query.Has("sig"):
		return fmt.Errorf("a URL takes no credentials; set %s", provider.credentials)
	case u.Host == "" || strings.Contains(u.Host, ":") || strings.Contains(u.Host, ".core.windows.net"):
		return fmt.Errorf("the URL looks like %s", provider.shape)
	}
	return checkParameters(query)
}

var providers = map[string]struct{ shape, credentials string }{
	"s3":     {"s3://bucket/prefix, and names a server with ?endpoint=https://host:port", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"},
	"gs":     {"gs://bucket/prefix, and names a server with ?endpoint=https://host:port", "GOOGLE_APPLICATION_CREDENTIALS"},
	"azblob": {"azblob://container/prefix?storage_account=NAME", "AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"},
}

// checkParameters refuses a path or a second query that was added to the end of a
// URL, where it became part of the last parameter.
func checkParameters(query url.Values) error {
	takesPath := []string{"endpoint", "role", "role_external_id", "kmskeyid", "profile", "web_identity_token_file", "private_key_path"}
	for name, values := range query {
		for _, value := range values {
			if strings.Contains(value, "?") || strings.Contains(value, "/") && !slices.Contains(takesPath, name) {
				return fmt.Errorf("the parameter %s runs on into a path or query; a URL's path goes before its one '?'", name)
			}
		}
	}
	return nil
}

//go:build !ckpt_slim

package blob

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/storage"
	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/gcsblob"
	"gocloud.dev/gcp"
	"golang.org/x/oauth2"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"github.com/ckpt/ckpt/fs"
)

var errZonal = errors.New("a zonal (Rapid) bucket shows objects that are partly written, so commits to it would not be safe; use a regional bucket")

// openGCS opens the bucket of a gs URL that has no path. gcsblob's own opener would
// wait for a silent server for ever, and print its warnings on standard output.
func openGCS(ctx context.Context, u url.URL, timeout time.Duration) (*cdk.Bucket, batchDelete, error) {
	query := u.Query()
	if zonal, _ := strconv.ParseBool(query.Get("zonal")); zonal {
		return nil, nil, errZonal
	}
	for name := range query {
		switch name {
		case "endpoint", "anonymous":
		case "grpc", "zonal", "universe_domain", "access_id", "private_key_path": // which only gcsblob knows
			bucket, err := cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
			return bucket, nil, err
		default:
			return nil, nil, fmt.Errorf("unknown query parameter %q", name)
		}
	}
	anonymous, err := strconv.ParseBool(query.Get("anonymous"))
	if err != nil && query.Has("anonymous") {
		return nil, nil, errors.New("anonymous must be true or false")
	}

	ctx = context.WithoutCancel(ctx) // tokens are renewed under it
	client := newHTTPClient(timeout)
	if isEmulated := os.Getenv("STORAGE_EMULATOR_HOST") != "" && !query.Has("endpoint"); !anonymous && !isEmulated {
		credentials, err := gcp.DefaultCredentials(context.WithValue(ctx, oauth2.HTTPClient, client))
		if err != nil {
			return nil, nil, fmt.Errorf("no Google credentials: %w", err)
		}
		client = &http.Client{Transport: &oauth2.Transport{Source: credentials.TokenSource, Base: client.Transport}}
	}
	options := []option.ClientOption{option.WithHTTPClient(client), option.WithoutAuthentication()} // client does it
	if query.Has("endpoint") {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(query.Get("endpoint"), "/")+"/storage/v1/"))
	}
	sdk, err := storage.NewClient(ctx, options...)
	if err != nil {
		return nil, nil, err
	}
	bucket, err := gcsblob.OpenBucket(ctx, nil, u.Host, &gcsblob.Options{Client: sdk})
	if server := gcsServer(query); server != "" {
		return bucket, gcsBatcher{client, server, u.Host}.delete, err
	}
	return bucket, nil, err
}

// gcsServer returns the URL of the server that the SDK calls, or "" if only the SDK can tell.
func gcsServer(query url.Values) string {
	emulator := os.Getenv("STORAGE_EMULATOR_HOST")
	switch {
	case query.Has("endpoint"):
		return strings.TrimSuffix(query.Get("endpoint"), "/")
	case strings.Contains(emulator, "://"):
		return strings.TrimSuffix(emulator, "/")
	case emulator != "":
		return "http://" + emulator
	case os.Getenv("GOOGLE_CLOUD_UNIVERSE_DOMAIN") != "":
		return ""
	}
	return "https://storage.googleapis.com"
}

// findGCS reports whether gcsblob drives a bucket. A bucket reveals its name and prefix
// only in a request, so this prepares one and stops it from being sent.
func findGCS(ctx context.Context, bucket *cdk.Bucket) (*gcsStore, bool) {
	var client *storage.Client
	if !bucket.As(&client) {
		return nil, false
	}
	const key = "x"
	var object **storage.ObjectHandle
	_, _ = bucket.NewReader(ctx, key, &cdk.ReaderOptions{BeforeRead: func(as func(any) bool) error {
		as(&object)
		return errNotToBeSent
	}})
	if object == nil {
		return nil, false
	}
	handle := client.Bucket((*object).BucketName()).Retryer(storage.WithPolicy(storage.RetryNever)) // fs.Retry does it
	return &gcsStore{bucket: handle, prefix: strings.TrimSuffix((*object).ObjectName(), key)}, true
}

// checkKind refuses a zonal bucket, and notes soft delete. The usual roles do not let a
// writer look at the bucket itself; a zonal one then refuses the first write instead.
func (s *gcsStore) checkKind(ctx context.Context) error {
	attributes, err := s.bucket.Attrs(ctx)
	if err := gcsError(err); fs.IsTransient(err) {
		return err
	}
	if err == nil && (strings.EqualFold(attributes.LocationType, "zone") || attributes.StorageClass == "RAPID") {
		return errZonal
	}
	if err == nil && attributes.SoftDeletePolicy != nil {
		s.softDelete = attributes.SoftDeletePolicy.RetentionDuration
	}
	return nil
}

// gcsError classifies and shortens an error of the SDK, which may be nil. The result
// never matches ErrNotExist.
func gcsError(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return loginError(refusal.Response.StatusCode, "get a Google token: "+strings.Join(strings.Fields(string(refusal.Body)), " "))
	}
	if errors.Is(err, storage.ErrBucketNotExist) {
		return storeError{text: "404 Not Found: the bucket does not exist"}
	}
	if reply, ok := errors.AsType[*googleapi.Error](err); ok {
		return httpError(nil, reply.Code, describeReply(reply.Code, "", reply.Message, reply.Body))
	}
	if storage.ShouldRetry(err) && !errors.As(err, new(*url.Error)) { // such as gRPC's
		return fs.Transient(storeError{text: err.Error(), silent: isTimeout(err)})
	}
	return httpError(err, 0, withoutURL(err))
}

// gcsStatus returns the status of the reply that caused err, or 0.
func gcsStatus(err error) int {
	if reply, ok := errors.AsType[*googleapi.Error](err); ok {
		return reply.Code
	}
	return 0
}

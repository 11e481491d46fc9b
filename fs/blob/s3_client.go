package blob

import (
	"context"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/feature/s3/transfermanager"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"
	cdk "gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"
)

// An s3Target is where, and how, an s3blob bucket stores its objects.
type s3Target struct {
	client     *s3.Client
	bucket     *string
	prefix     string
	encryption types.ServerSideEncryption
	kmsKey     *string
}

// findS3Target reports whether s3blob drives a bucket. A bucket reveals its
// settings only in a request, so this prepares one and stops it from being sent.
func findS3Target(ctx context.Context, bucket *cdk.Bucket) (target s3Target, ok bool) {
	isS3 := bucket.As(&target.client)
	if !isS3 {
		return target, false
	}
	const key = "x"
	var in *transfermanager.UploadObjectInput
	_, _ = bucket.NewWriter(ctx, key, &cdk.WriterOptions{ContentType: contentType, BeforeWrite: func(as func(any) bool) error {
		ok = as(&in)
		return errNotToBeSent
	}})
	if ok {
		target.bucket, target.kmsKey = in.Bucket, in.SSEKMSKeyID
		target.encryption = types.ServerSideEncryption(in.ServerSideEncryption)
		target.prefix, ok = strings.CutSuffix(aws.ToString(in.Key), key)
	}
	return target, ok
}

func newS3Store(ctx context.Context, target s3Target, timeout time.Duration) (*s3Store, error) {
	options := target.client.Options()
	if options.Region == "" {
		return nil, storeError{text: "no AWS region; add ?region=NAME to the URL or set AWS_REGION (servers other than AWS mostly take us-east-1)"}
	}
	// Asking now fails at once, where every request would first be retried.
	if provider := options.Credentials; provider != nil && !aws.IsCredentialsProvider(provider, aws.AnonymousCredentials{}) {
		credentials, err := provider.Retrieve(ctx)
		if err != nil {
			return nil, storeError{text: "no AWS credentials: " + err.Error()}
		}
		if cache, ok := provider.(*aws.CredentialsCache); ok && credentials.CanExpire {
			options.APIOptions = append(options.APIOptions, renewWhenRefused(cache))
		}
	}
	options.Logger = logging.Nop{}
	options.Retryer, options.RetryMaxAttempts = aws.NopRetryer{}, 0 // fs.Retry does it
	// The SDK cannot check a range, and checkpoints carry their own checksums.
	options.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	if client, ok := options.HTTPClient.(*awshttp.BuildableClient); ok {
		options.HTTPClient = client.WithTransportOptions(func(t *http.Transport) { tuneTransport(t, timeout) })
	}
	target.client = s3.New(options)
	return &s3Store{s3Target: target, uploader: newUploader()}, nil
}

// A staleCredentials is a refusal that new credentials may overcome.
type staleCredentials struct{ error }

func (e staleCredentials) Unwrap() error { return e.error }

// renewWhenRefused drops temporary credentials that the server no longer takes. The
// SDK keeps them until their last moment by this machine's clock.
func renewWhenRefused(cache *aws.CredentialsCache) func(*middleware.Stack) error {
	renew := func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
		out, metadata, err := next.HandleInitialize(ctx, in)
		switch errorCode(err) {
		case "ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId", "InvalidAccessKeyId":
			cache.Invalidate()
			err = staleCredentials{err}
		}
		return out, metadata, err
	}
	return func(stack *middleware.Stack) error {
		return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("RenewWhenRefused", renew), middleware.Before)
	}
}

// roleParameters are those of an S3 URL that ask for a role.
var roleParameters = []string{"role", "role_session_name", "role_external_id", "role_duration", "web_identity_token_file"}

// openS3 opens the bucket of an S3 URL that has no path.
func openS3(ctx context.Context, u url.URL) (*cdk.Bucket, error) {
	query := u.Query()
	if isIPEndpoint(query.Get("endpoint")) {
		// s3blob would put the bucket in front of the address, as if it were a domain.
		query.Set("use_path_style", "true")
	}
	u.RawQuery = query.Encode()
	bucket, err := cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
	if err != nil || !query.Has("role") {
		return bucket, err
	}

	// Given a role, s3blob drops the profile and most other parameters. So take only
	// the credentials from that bucket, and the rest from one without the role.
	defer bucket.Close()
	withRole, _ := findS3Target(ctx, bucket)
	for _, name := range roleParameters {
		query.Del(name)
	}
	u.RawQuery = query.Encode()
	plain, err := cdk.DefaultURLMux().OpenBucketURL(ctx, &u)
	if err != nil {
		return nil, err
	}
	defer plain.Close()
	target, _ := findS3Target(ctx, plain)
	client := s3.New(target.client.Options(), func(o *s3.Options) { o.Credentials = withRole.client.Options().Credentials })
	return s3blob.OpenBucket(ctx, client, u.Host, &s3blob.Options{EncryptionType: target.encryption, KMSEncryptionID: aws.ToString(target.kmsKey)})
}

func isIPEndpoint(endpoint string) bool {
	u, err := url.Parse(endpoint)
	return err == nil && net.ParseIP(u.Hostname()) != nil
}

package blob

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	iofs "io/fs"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/feature/s3/transfermanager"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	cdk "gocloud.dev/blob"

	"github.com/ckpt/ckpt/fs"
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
		return errors.New("not to be sent")
	}})
	if ok {
		target.bucket, target.kmsKey = in.Bucket, in.SSEKMSKeyID
		target.encryption = types.ServerSideEncryption(in.ServerSideEncryption)
		target.prefix, ok = strings.CutSuffix(aws.ToString(in.Key), key)
	}
	return target, ok
}

// idleConnections covers a saver's reads and parts, so none is set up twice.
const idleConnections = 64

func newS3Store(ctx context.Context, target s3Target, timeout time.Duration) (*s3Store, error) {
	options := target.client.Options()
	if options.Region == "" {
		return nil, storeError{text: "no AWS region; add ?region=NAME to the URL or set AWS_REGION (servers other than AWS mostly take us-east-1)"}
	}
	// Asking now fails at once, where every request would first be retried.
	if provider := options.Credentials; provider != nil && !aws.IsCredentialsProvider(provider, aws.AnonymousCredentials{}) {
		if _, err := provider.Retrieve(ctx); err != nil {
			return nil, storeError{text: "no AWS credentials: " + err.Error()}
		}
	}
	options.Logger = logging.Nop{}
	options.Retryer, options.RetryMaxAttempts = aws.NopRetryer{}, 0 // fs.Retry does it
	// The SDK cannot check a range, and checkpoints carry their own checksums.
	options.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	if client, ok := options.HTTPClient.(*awshttp.BuildableClient); ok {
		options.HTTPClient = client.WithTransportOptions(func(t *http.Transport) {
			t.MaxIdleConnsPerHost = idleConnections
			dial := t.DialContext
			t.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := dial(ctx, network, address)
				if err != nil {
					return nil, err
				}
				return watchedConn{conn, timeout}, nil
			}
		})
	}
	target.client = s3.New(options)
	return &s3Store{target, make(slots, sharedParts)}, nil
}

// A watchedConn fails once nothing has moved, either way, for a while. The SDK
// would wait for a silent server for ever.
type watchedConn struct {
	net.Conn
	timeout time.Duration
}

func (c watchedConn) Read(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout)) // fails only if Read will
	return c.Conn.Read(p)
}

func (c watchedConn) Write(p []byte) (int, error) {
	_ = c.SetDeadline(time.Now().Add(c.timeout))
	return c.Conn.Write(p)
}

// retryStep repeats one step of a multipart upload for a few seconds. fs.Retry
// could only start over, and a large upload would never outlast a busy server.
//
// Each silence takes a whole timeout, so a step that met one is repeated only if
// other parts have got through meanwhile.
func retryStep(partsSent *atomic.Int64) func(*s3.Options) {
	sentBefore := partsSent.Load()
	isWorthRepeating := func(err error) aws.Ternary {
		return aws.BoolTernary(mayPass(err) && errorCode(err) != "NoSuchUpload" && (!isSilence(err) || partsSent.Load() > sentBefore))
	}
	retryer := retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = 6
		o.RateLimiter = ratelimit.None
		o.Backoff = retry.BackoffDelayerFunc(func(attempt int, _ error) (time.Duration, error) {
			sentBefore = partsSent.Load()
			return rand.N(100 * time.Millisecond << attempt), nil
		})
		o.Retryables = []retry.IsErrorRetryable{retry.IsErrorRetryableFunc(isWorthRepeating)}
	})
	return func(o *s3.Options) { o.Retryer = retryer }
}

// isSilence reports whether a connection timed out.
func isSilence(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Timeout()
}

func errorCode(err error) string {
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		return api.ErrorCode()
	}
	return ""
}

func httpStatus(err error) int {
	if response, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && response.Response != nil && response.Response.Response != nil {
		return response.HTTPStatusCode()
	}
	return 0
}

// mayPass reports whether trying again could help.
func mayPass(err error) bool {
	switch errorCode(err) {
	case "InternalError", "SlowDown", "RequestTimeout", "IncompleteBody", "BadDigest",
		"ConditionalRequestConflict", "OperationAborted", "NoSuchUpload":
		return true
	}
	switch httpStatus(err) {
	case http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	dns, _ := errors.AsType[*net.DNSError](err)
	if dns != nil && dns.IsNotFound || errors.As(err, new(*tls.CertificateVerificationError)) || errors.Is(err, http.ErrSchemeMismatch) {
		return false // a mistyped endpoint
	}
	return errors.As(err, new(*smithyhttp.RequestSendError)) || errors.As(err, new(*net.OpError)) || errors.Is(err, io.ErrUnexpectedEOF)
}

// s3Error classifies and shortens an error of the SDK, which may be nil. The
// result never matches ErrNotExist.
func s3Error(err error) error {
	if err == nil {
		return nil
	}
	e := storeError{text: err.Error()}
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		e.text = strings.TrimSuffix(fmt.Sprintf("%s: %s", api.ErrorCode(), api.ErrorMessage()), ": ")
	} else if send, ok := errors.AsType[*url.Error](err); ok {
		e.text = send.Err.Error()
	}
	switch {
	case httpStatus(err) == http.StatusForbidden, errorCode(err) == "AccessDenied":
		e.kind = iofs.ErrPermission
	case mayPass(err):
		return fs.Transient(e)
	}
	return e
}

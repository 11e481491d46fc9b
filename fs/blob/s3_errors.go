package blob

import (
	"errors"
	"fmt"
	iofs "io/fs"
	"net/http"
	"strings"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/ckpt/ckpt/fs"
)

// s3Error classifies and shortens an error of the SDK, which may be nil. The
// result never matches ErrNotExist.
func s3Error(err error) error {
	if err == nil {
		return nil
	}
	text := describeS3Error(err)
	if errors.As(err, new(staleCredentials)) {
		return fs.Transient(storeError{text: text})
	}
	switch errorCode(err) {
	case "InternalError", "SlowDown", "RequestTimeout", "IncompleteBody", "BadDigest",
		"ConditionalRequestConflict", "OperationAborted", "RequestTimeTooSkewed",
		"Throttling", "ThrottlingException", "KMS.ThrottlingException", "IDPCommunicationError":
		return fs.Transient(storeError{text: text})
	case "NoSuchUpload":
		return fs.Transient(storeError{text: text, uploadGone: true})
	case "ExpiredToken", "TokenRefreshRequired":
		return storeError{text: text + " (fixed credentials cannot be renewed; use a role, web identity or credential_process)", kind: iofs.ErrPermission}
	case "AccessDenied":
		return storeError{text: text, kind: iofs.ErrPermission}
	}
	return httpError(err, httpStatus(err), text)
}

func describeS3Error(err error) string {
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		return withoutURL(err)
	}
	text := strings.TrimSuffix(fmt.Sprintf("%s: %s", api.ErrorCode(), api.ErrorMessage()), ": ")
	if status := httpStatus(err); status == http.StatusMovedPermanently || api.ErrorCode() == "AuthorizationHeaderMalformed" {
		if region := s3Reply(err).Header.Get("X-Amz-Bucket-Region"); region != "" {
			text += fmt.Sprintf(" (the bucket is in %[1]s; add ?region=%[1]s to the URL)", region)
		}
	}
	return text
}

func errorCode(err error) string {
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		return api.ErrorCode()
	}
	return ""
}

func httpStatus(err error) int { return s3Reply(err).StatusCode }

// s3Reply returns the reply that caused err, or an empty one.
func s3Reply(err error) *http.Response {
	if failure, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && failure.Response != nil && failure.Response.Response != nil {
		return failure.Response.Response
	}
	return new(http.Response)
}

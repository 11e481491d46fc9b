package blob

import (
	"crypto/tls"
	"errors"
	"io"
	iofs "io/fs"
	"net"
	"net/http"
	"net/url"

	"github.com/ckpt/ckpt/fs"
)

// A storeError keeps only the text of a driver's error, and matches only kind.
// The original may wrap anything: a missing token file would match ErrNotExist,
// and a cut connection io.EOF.
type storeError struct {
	text string
	kind error // nil, or an error of io/fs
	// silent means that the server said nothing for a whole timeout.
	silent bool
	// uploadGone means that the store has dropped the parts sent so far.
	uploadGone bool
}

func (e storeError) Error() string { return e.text }
func (e storeError) Unwrap() error { return e.kind }

// httpError classifies the failure of a request by the status of its reply, which is
// 0 if there was none. The result never matches ErrNotExist.
func httpError(err error, status int, text string) error {
	e := storeError{text: text, silent: isTimeout(err)}
	switch {
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		e.kind = iofs.ErrPermission
	case isBusy(status), isNetworkTrouble(err):
		return fs.Transient(e)
	}
	return e
}

func isBusy(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return false
}

// isNetworkTrouble leaves out the failures that a mistyped endpoint causes.
func isNetworkTrouble(err error) bool {
	dns, _ := errors.AsType[*net.DNSError](err)
	if dns != nil && dns.IsNotFound || errors.As(err, new(*tls.CertificateVerificationError)) || errors.Is(err, http.ErrSchemeMismatch) {
		return false
	}
	return errors.As(err, new(*url.Error)) || errors.As(err, new(*net.OpError)) || errors.Is(err, io.ErrUnexpectedEOF)
}

func isTimeout(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Timeout()
}

// withoutURL returns the text of err less the URL of a request that got no reply,
// which may hold a signature.
func withoutURL(err error) string {
	if send, ok := errors.AsType[*url.Error](err); ok {
		return send.Err.Error()
	}
	return err.Error()
}

// brokenStream classifies the failure of a reply's body.
func brokenStream(err error) error { return fs.Transient(storeError{text: withoutURL(err)}) }

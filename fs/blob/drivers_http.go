//go:build !ckpt_slim

package blob

// This file holds what the drivers for GCS and Azure share.

import (
	"cmp"
	"encoding/xml"
	"fmt"
	iofs "io/fs"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/ckpt/ckpt/fs"
)

// newHTTPClient speaks only HTTP/1.1, so that parallel transfers do not share one
// TCP connection.
func newHTTPClient(timeout time.Duration) *http.Client {
	transport := &http.Transport{
		Proxy:              http.ProxyFromEnvironment,
		DialContext:        (&net.Dialer{Timeout: timeout}).DialContext,
		DisableCompression: true,
	}
	tuneTransport(transport, timeout)
	return &http.Client{Transport: transport}
}

// describeReply puts a failure in one line. code and message may be empty, or be in body.
func describeReply(status int, code, message, body string) string {
	var details struct{ Code, Message, Details string }
	_ = xml.Unmarshal([]byte(body), &details) // a gateway's page has none
	code = cmp.Or(code, details.Code, http.StatusText(status))
	return strings.TrimSuffix(fmt.Sprintf("%d %s: %s", status, code, firstLine(cmp.Or(message, details.Details, details.Message))), ": ")
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return line
}

// loginError classifies the reply of a server that hands out tokens.
func loginError(status int, text string) error {
	if isBusy(status) {
		return fs.Transient(storeError{text: text})
	}
	return storeError{text: text, kind: iofs.ErrPermission}
}

package rpc

import (
	"cmp"
	"context"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// CheckAddress returns an error unless it is safe to listen on host:port with these settings.
func CheckAddress(address string, config *tls.Config, token string, allowInsecure bool) error {
	knowsCaller := config != nil && (token != "" || config.ClientAuth == tls.RequireAndVerifyClientCert)
	if knowsCaller || allowInsecure || isLoopback(address) {
		return nil
	}
	return fmt.Errorf("%s is not a loopback address: it needs TLS with a token or client certificates, or the insecure setting", address)
}

// isLoopback reports whether host:port can be reached only from this machine.
func isLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// CheckToken refuses a token that a header cannot carry.
func CheckToken(token string) error {
	if strings.ContainsFunc(token, func(r rune) bool { return r < '!' || r > '~' }) {
		return errors.New("the token must be printable ASCII without spaces")
	}
	return nil
}

// HasToken reports whether the values of an Authorization header carry the token, if there is one.
func HasToken(header []string, token string) bool {
	return token == "" || subtle.ConstantTimeCompare([]byte(cmp.Or(header...)), []byte(bearer(token).header())) == 1
}

// Authorize refuses an incoming call that lacks the token.
func Authorize(ctx context.Context, token string) error {
	if !HasToken(metadata.ValueFromIncomingContext(ctx, "authorization"), token) {
		return status.Error(codes.Unauthenticated, "the token is missing or wrong")
	}
	return nil
}

type bearer string

func (b bearer) header() string { return "Bearer " + string(b) }

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": b.header()}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

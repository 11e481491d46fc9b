package blob_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
)

func isListing(r *http.Request) bool {
	return r.Method == http.MethodGet && r.URL.Query().Has("prefix")
}

func isDelete(r *http.Request) bool { return r.Method == http.MethodDelete }

// isBatch matches each store's request to delete several objects.
func isBatch(r *http.Request) bool {
	return r.URL.Query().Has("delete") || strings.HasPrefix(r.URL.Path, "/batch/") || r.URL.Query().Get("comp") == "batch"
}

// requestsOf matches the requests that each call needs the right to make.
var requestsOf = map[string]func(*http.Request) bool{
	"Open": func(r *http.Request) bool {
		return r.Method == http.MethodHead || r.Method == http.MethodGet && !isListing(r)
	},
	"List":   isListing,
	"Remove": func(r *http.Request) bool { return isDelete(r) || isBatch(r) },
}

func TestRefusalsAreNotAbsence(t *testing.T) {
	onEveryServer(t, func(t *testing.T, s server) {
		r := s.newRoot(t)
		fstest.TestRefusals(t, r.open(t), func(t *testing.T, op string) fs.FS {
			proxied, proxy := r.viaHTTP(t)
			proxy.SetWhen(requestsOf[op], s3Failure(http.StatusForbidden, "AccessDenied"))
			return proxied.open(t)
		})
	})
}

// Drivers such as gcsblob report a refusal as "not found".
func TestPortableRefusalsAreNotAbsence(t *testing.T) {
	r := newRoot(t)
	fstest.TestRefusals(t, r.open(t), func(t *testing.T, op string) fs.FS {
		proxied, proxy := r.viaHTTP(t)
		refusal := s3Failure(http.StatusNotFound, "NoSuchKey")
		if op == "List" {
			refusal = s3Failure(http.StatusForbidden, "AccessDenied")
		}
		proxy.SetWhen(requestsOf[op], refusal)
		return proxied.openPortable(t)
	})
}

func s3Failure(status int, code string) faultproxy.Fault {
	return faultproxy.Reply(status, "<Error><Code>"+code+"</Code></Error>")
}

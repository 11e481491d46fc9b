//go:build !ckpt_slim

package blob

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"net/url"
	"strings"

	"google.golang.org/api/googleapi"

	"github.com/ckpt/ckpt/internal/retryhook"
)

// gcsBatchSize is the most calls that Google takes in a batch.
const gcsBatchSize = 100

func (s *gcsStore) remove(ctx context.Context, keys []string) error {
	s.warnOfSoftDelete(ctx)
	names := make([]string, len(keys))
	for i, key := range keys {
		names[i] = s.prefix + key
	}
	left, err := s.deleteBatch.inBatches(ctx, names, gcsBatchSize)
	if err != nil {
		return err
	}
	return removeEach(ctx, left, func(ctx context.Context, name string) error { return gcsKeyError(s.bucket.Object(name).Delete(ctx)) })
}

// warnOfSoftDelete tells the first caller that deletes and has a logger, so that readers are not bothered.
func (s *gcsStore) warnOfSoftDelete(ctx context.Context) {
	logger := retryhook.Logger(ctx)
	if s.softDelete == 0 || logger == nil || s.hasWarned.Swap(true) {
		return
	}
	logger.WarnContext(ctx, fmt.Sprintf("this bucket has soft delete, so Google bills every pruned checkpoint for %.3g more days; "+
		"to turn that off for the whole bucket, run: gcloud storage buckets update gs://%s --clear-soft-delete",
		s.softDelete.Hours()/24, s.bucket.BucketName()))
}

// A gcsBatcher makes the batch calls of the JSON API, which the SDK lacks.
type gcsBatcher struct {
	client *http.Client
	server string // a URL with no slash at its end
	bucket string
}

func (b gcsBatcher) delete(ctx context.Context, names []string) (left []string, _ error) {
	var body bytes.Buffer // so no write fails
	calls := multipart.NewWriter(&body)
	for i, name := range names {
		call, _ := calls.CreatePart(textproto.MIMEHeader{"Content-Type": {"application/http"}, "Content-ID": {fmt.Sprintf("<%d>", i)}})
		_, _ = fmt.Fprintf(call, "DELETE /storage/v1/b/%s/o/%s HTTP/1.1\r\n\r\n", escapeSegment(b.bucket), escapeSegment(name))
	}
	_ = calls.Close()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, b.server+"/batch/storage/v1", &body)
	if err != nil {
		return nil, gcsError(err)
	}
	request.Header.Set("Content-Type", "multipart/mixed; boundary="+calls.Boundary())
	reply, err := b.client.Do(request)
	if err != nil {
		return nil, gcsError(err)
	}
	defer reply.Body.Close()
	if err := googleapi.CheckResponse(reply); err != nil {
		return nil, gcsError(err)
	}
	statuses := readBatchStatuses(reply)
	for i, name := range names {
		if status := statuses[fmt.Sprintf("<response-%d>", i)]; status/100 != 2 && status != http.StatusNotFound {
			left = append(left, name)
		}
	}
	return left, nil
}

// escapeSegment leaves no character that a server might read as another, such as '+'.
func escapeSegment(name string) string { return strings.ReplaceAll(url.QueryEscape(name), "+", "%20") }

// readBatchStatuses returns the status of each call by its ID, as far as the reply can be read.
func readBatchStatuses(reply *http.Response) map[string]int {
	statuses := map[string]int{}
	_, parameters, _ := mime.ParseMediaType(reply.Header.Get("Content-Type")) // without a boundary there are no parts
	parts := multipart.NewReader(reply.Body, parameters["boundary"])
	for {
		part, err := parts.NextPart()
		if err != nil {
			return statuses
		}
		// The blank line that ends the headers may count as part of the next boundary.
		answer, err := http.ReadResponse(bufio.NewReader(io.MultiReader(part, strings.NewReader("\r\n"))), nil)
		if err == nil {
			statuses[part.Header.Get("Content-ID")] = answer.StatusCode
			_ = answer.Body.Close()
		}
	}
}

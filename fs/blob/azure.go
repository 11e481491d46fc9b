//go:build !ckpt_slim

package blob

import (
	"context"
	"io"
	"net/http"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	azblob "github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/storehint"
)

// An azureStore calls Azure Blob Storage directly. Going through azureblob would report
// a mistyped account as a missing key, and store '%' in a way that no other tool does.
type azureStore struct {
	client *container.Client
	prefix string
	*uploader
}

// Roots that were written through azureblob have its escapes in their names. They are
// read and deleted under those, or their checkpoints would pass for damaged.
var (
	escapeAsGocloud = strings.NewReplacer("%", "__0x25__", `\`, "__0x5c__", "#", "__0x23__", "?", "__0x3f__", `"`, "__0x22__")
	unescapeGocloud = strings.NewReplacer("__0x25__", "%", "__0x5c__", `\`, "__0x23__", "#", "__0x3f__", "?", "__0x22__", `"`)
)

// spellings returns the names that a key may have, and first the one that it is given.
func (s *azureStore) spellings(key string) []string {
	escaped := escapeAsGocloud.Replace(key)
	if escaped == key || strings.Contains(key, `\`) { // which Azure takes for a slash
		return []string{s.prefix + escaped}
	}
	return []string{s.prefix + key, s.prefix + escaped}
}

// read makes a request about a key, under each spelling until one exists.
func (s *azureStore) read(ctx context.Context, key string, request func(context.Context, *blockblob.Client) error) error {
	for _, name := range s.spellings(key) {
		var reply *http.Response
		err := request(policy.WithCaptureResponse(once(ctx), &reply), s.client.NewBlockBlobClient(name))
		if err == nil && reply.Header.Get("X-Ms-Resource-Type") != "" {
			_ = reply.Body.Close()
			return errHierarchical
		}
		if !bloberror.HasCode(err, bloberror.BlobNotFound) {
			return azureError(err)
		}
		if storehint.IsPoll(ctx) { // what is yet to come gets the first spelling
			break
		}
	}
	return fs.ErrNotExist
}

func (s *azureStore) get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, int64, error) {
	options := &azblob.DownloadStreamOptions{Range: azblob.HTTPRange{Offset: offset}}
	if length >= 0 {
		options.Range.Count = max(length, 1) // 0 means the rest
	}
	var reply azblob.DownloadStreamResponse
	err := s.read(ctx, key, func(ctx context.Context, blob *blockblob.Client) (err error) {
		reply, err = blob.DownloadStream(ctx, options)
		if bloberror.HasCode(err, bloberror.InvalidRange) {
			return nil
		}
		return err
	})
	if err != nil || reply.Body == nil {
		return http.NoBody, 0, err
	}
	return checkRange(reply.Body, reply.ContentLength, valueOf(reply.ContentRange), offset, length)
}

func (*azureStore) readError(err error) error { return brokenStream(err) }

func (s *azureStore) size(ctx context.Context, key string) (size int64, err error) {
	err = s.read(ctx, key, func(ctx context.Context, blob *blockblob.Client) error {
		properties, err := blob.GetProperties(ctx, nil)
		size = valueOf(properties.ContentLength)
		return err
	})
	return size, err
}

// escapedToken starts the token of a listing that goes on under the second spelling.
const escapedToken = "escaped "

func (s *azureStore) list(ctx context.Context, query listing) (page []object, next string, err error) {
	prefixes := s.spellings(query.prefix)
	marker, isEscaped := strings.CutPrefix(query.token, escapedToken)
	if isEscaped {
		page, next, err = s.listPage(ctx, prefixes[1], marker, query)
		if next != "" {
			next = escapedToken + next
		}
		return page, next, err
	}
	page, next, err = s.listPage(ctx, prefixes[0], marker, query)
	if next == "" && len(prefixes) > 1 {
		next = escapedToken
	}
	return page, next, err
}

func (s *azureStore) listPage(ctx context.Context, prefix, marker string, query listing) (page []object, next string, err error) {
	options := &container.ListBlobsHierarchyOptions{Prefix: &prefix, Marker: optional(marker), MaxResults: new(int32(query.limit))}
	reply, err := s.client.NewListBlobsHierarchyPager(query.delimiter, options).NextPage(once(ctx))
	if err != nil {
		return nil, "", azureError(err)
	}
	// The SDK decodes any 200 reply, such as a web page, as an empty listing.
	if reply.Segment == nil {
		return nil, "", storeError{text: "the reply is not an Azure listing"}
	}
	keyOf := func(name *string) string { return unescapeGocloud.Replace(strings.TrimPrefix(valueOf(name), s.prefix)) }
	for _, blob := range reply.Segment.BlobItems {
		page = append(page, object{keyOf(blob.Name), valueOf(valueOf(blob.Properties).ContentLength)})
	}
	for _, folder := range reply.Segment.BlobPrefixes {
		page = append(page, object{key: keyOf(folder.Name)})
	}
	return page, valueOf(reply.NextMarker), nil
}

// readRate is Microsoft's target for a single blob.
func (*azureStore) readRate() int { return 500 }

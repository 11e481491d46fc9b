//go:build !ckpt_slim

package blob

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	azblob "github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

// azureTokenKey is tokenKey as Azure allows it, and as the SDK spells it in replies.
const azureTokenKey = "Ckptupload"

// An azureBlob is a destination in Azure. Its parts are blocks.
type azureBlob struct {
	client *blockblob.Client
	token  string
}

func (s *azureStore) put(ctx context.Context, key string, sizeHint int64, write func(io.Writer) error) error {
	to := azureBlob{s.client.NewBlockBlobClient(s.spellings(key)[0]), uuid.NewString()}
	return s.putInParts(ctx, to, sizeHint, write)
}

func (b azureBlob) putWhole(ctx context.Context, body *io.SectionReader) error {
	_, err := b.client.Upload(once(ctx), streaming.NopCloser(body), &blockblob.UploadOptions{
		AccessConditions: ifMissing(), Metadata: b.metadata(), HTTPHeaders: &azblob.HTTPHeaders{BlobContentType: new(contentType)},
	})
	if bloberror.HasCode(err, bloberror.BlobAlreadyExists) && b.isMissing(ctx) {
		// Azurite counts the blocks of an abandoned upload as a blob, but not in a commit.
		return b.putAsBlocks(ctx, body)
	}
	return azurePublishError(err)
}

func (b azureBlob) putAsBlocks(ctx context.Context, body *io.SectionReader) error {
	if body.Size() == 0 {
		return b.complete(ctx, 0)
	}
	if err := b.putPart(ctx, 1, io.NewSectionReader(body, 0, body.Size())); err != nil {
		return err
	}
	return b.complete(ctx, 1)
}

func (azureBlob) begin(context.Context) (equalParts bool, err error) { return false, nil }

// blockID holds the token, because rivals put their blocks under one name.
func (b azureBlob) blockID(number int) string {
	return base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%s-%05d", b.token, number))
}

func (b azureBlob) putPart(ctx context.Context, number int, body *io.SectionReader) error {
	_, err := b.client.StageBlock(once(ctx), b.blockID(number), streaming.NopCloser(body), nil)
	return azureError(err)
}

func (b azureBlob) complete(ctx context.Context, parts int) error {
	ids := make([]string, parts)
	for i := range ids {
		ids[i] = b.blockID(i + 1)
	}
	_, err := b.client.CommitBlockList(once(ctx), ids, &blockblob.CommitBlockListOptions{
		AccessConditions: ifMissing(), Metadata: b.metadata(), HTTPHeaders: &azblob.HTTPHeaders{BlobContentType: new(contentType)},
	})
	return azurePublishError(err)
}

// abort leaves the blocks to Azure, which drops them after a week. Only deleting the
// blob would do so sooner, and that may be a rival's.
func (azureBlob) abort(context.Context) error { return nil }

func (b azureBlob) isOurs(ctx context.Context) bool {
	properties, err := b.client.GetProperties(once(ctx), nil)
	return err == nil && valueOf(properties.Metadata[azureTokenKey]) == b.token
}

func (b azureBlob) isMissing(ctx context.Context) bool {
	_, err := b.client.GetProperties(once(ctx), nil)
	return bloberror.HasCode(err, bloberror.BlobNotFound)
}

func (b azureBlob) metadata() map[string]*string { return map[string]*string{azureTokenKey: &b.token} }

func ifMissing() *azblob.AccessConditions {
	return &azblob.AccessConditions{ModifiedAccessConditions: &azblob.ModifiedAccessConditions{IfNoneMatch: new(azcore.ETagAny)}}
}

func azurePublishError(err error) error {
	switch {
	case bloberror.HasCode(err, bloberror.BlobAlreadyExists, bloberror.ConditionNotMet):
		return fs.ErrExist
	case bloberror.HasCode(err, bloberror.InvalidBlockList): // a rival's commit drops our blocks
		return fs.Transient(storeError{text: azureError(err).Error(), uploadGone: true})
	}
	return azureError(err)
}

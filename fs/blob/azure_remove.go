//go:build !ckpt_slim

package blob

import (
	"context"
	"fmt"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
)

// azureBatchSize is the most calls that Azure takes in a batch.
const azureBatchSize = 256

func (s *azureStore) remove(ctx context.Context, keys []string) error {
	var names []string
	for _, key := range keys {
		names = append(names, s.spellings(key)...)
	}
	left, err := batchDelete(s.deleteBatch).inBatches(ctx, names, azureBatchSize)
	if err != nil {
		return err
	}
	return removeEach(ctx, left, func(ctx context.Context, name string) error {
		if _, err := s.client.NewBlobClient(name).Delete(once(ctx), nil); !bloberror.HasCode(err, bloberror.BlobNotFound) {
			return azureError(err)
		}
		return nil
	})
}

func (s *azureStore) deleteBatch(ctx context.Context, names []string) (left []string, err error) {
	defer func() {
		// The SDK indexes its calls by whatever IDs the reply has.
		if cause := recover(); cause != nil {
			err = storeError{text: fmt.Sprint("the reply to a batch is malformed: ", cause)}
		}
	}()
	batch, err := s.client.NewBatchBuilder()
	if err != nil {
		return nil, azureError(err)
	}
	for _, name := range names {
		if err := batch.Delete(name, nil); err != nil {
			return nil, azureError(err)
		}
	}
	reply, err := s.client.SubmitBatch(once(ctx), batch, nil)
	if err != nil {
		return nil, azureError(err)
	}
	isGone := make([]bool, len(names))
	for _, answer := range reply.Responses {
		if answer.ContentID != nil {
			isGone[*answer.ContentID] = answer.Error == nil || bloberror.HasCode(answer.Error, bloberror.BlobNotFound)
		}
	}
	for i, name := range names {
		if !isGone[i] {
			left = append(left, name)
		}
	}
	return left, nil
}

//go:build !ckpt_slim

package blob_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"cloud.google.com/go/storage"
	azblob "github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/stretchr/testify/require"
)

// emulatedSize is less than stateSize, since the emulators are slow or keep all in memory.
const emulatedSize = stateSize / 4

// A bareCloud is an SDK that moves memory as several objects at once. It has two ways
// to put one.
type bareCloud struct {
	b         *testing.B
	root      root
	putObject func(key string, data []byte, inOneRequest bool) error
	getRange  func(key string, offset, length int64) (io.ReadCloser, error)
}

const bareObjectSize = emulatedSize / 8

func (c bareCloud) key(offset int) string {
	return *c.root.key(fmt.Sprint("bare/", offset/bareObjectSize))
}

func (c bareCloud) put(data []byte) []time.Duration {
	put := func(atOnce int, inOneRequest bool) time.Duration {
		require.NoError(c.b, c.root.open(c.b).Remove(c.b.Context(), "bare"))
		return inPieces(c.b, data, bareObjectSize, atOnce, func(offset int, piece []byte) error {
			return c.putObject(c.key(offset), piece, inOneRequest)
		})
	}
	return []time.Duration{put(4, true), put(8, true), put(8, false)}
}

func (c bareCloud) get(into []byte) []time.Duration {
	get := func(rangeSize, atOnce int) time.Duration {
		return inPieces(c.b, into, rangeSize, atOnce, func(offset int, piece []byte) error {
			body, err := c.getRange(c.key(offset), int64(offset%bareObjectSize), int64(len(piece)))
			if err != nil {
				return err
			}
			_, err = io.ReadFull(body, piece)
			return errors.Join(err, body.Close())
		})
	}
	return []time.Duration{get(bareObjectSize, 4), get(bareObjectSize, 8), get(16*mib, 16)}
}

func BenchmarkGCSScope(b *testing.B) {
	r := servers["gcs"].newRoot(b)
	b.Setenv("STORAGE_EMULATOR_HOST", r.address())
	client, err := storage.NewClient(b.Context())
	require.NoError(b, err)
	bucket := client.Bucket(r.Host)
	compareWithBare(b, r, emulatedSize, bareCloud{
		b: b, root: r,
		putObject: func(key string, data []byte, inOneRequest bool) error {
			w := bucket.Object(key).NewWriter(b.Context())
			if inOneRequest {
				w.ChunkSize = 0
			}
			_, err := w.Write(data)
			return errors.Join(err, w.Close())
		},
		getRange: func(key string, offset, length int64) (io.ReadCloser, error) {
			return bucket.Object(key).NewRangeReader(b.Context(), offset, length)
		},
	})
}

func BenchmarkAzureScope(b *testing.B) {
	r := servers["azure"].newRoot(b)
	client := r.azureSDK(b)
	compareWithBare(b, r, emulatedSize, bareCloud{
		b: b, root: r,
		putObject: func(key string, data []byte, inOneRequest bool) (err error) {
			blob := client.NewBlockBlobClient(key)
			if inOneRequest {
				_, err = blob.UploadBuffer(b.Context(), data, nil)
			} else {
				_, err = blob.UploadStream(b.Context(), bytes.NewReader(data), &blockblob.UploadStreamOptions{BlockSize: 8 * mib, Concurrency: 2})
			}
			return err
		},
		getRange: func(key string, offset, length int64) (io.ReadCloser, error) {
			reply, err := client.NewBlobClient(key).DownloadStream(b.Context(), &azblob.DownloadStreamOptions{Range: azblob.HTTPRange{Offset: offset, Count: length}})
			return reply.Body, err
		},
	})
}

package blob_test

import (
	"bytes"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/feature/s3/transfermanager"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// A bareClient is the baseline: the AWS SDK moving bytes that are already in
// memory, with no checksums of ours and no commit.
type bareClient struct {
	b      *testing.B
	root   root
	client *s3.Client
}

func (r root) bare(b *testing.B) bareClient {
	return bareClient{b, r, s3.New(r.sdk(b).Options(), func(o *s3.Options) { o.Logger = logging.Nop{} })}
}

func (c bareClient) put(data []byte) []time.Duration {
	return []time.Duration{c.putObjects(data, 4), c.putObjects(data, 16), c.putParts(data, 8)}
}

func (c bareClient) get(into []byte) []time.Duration {
	return []time.Duration{c.getRanges(into, 256*mib, 4), c.getRanges(into, 64*mib, 8), c.getRanges(into, 16*mib, 16)}
}

// inPieces times a transfer of data in pieces, some at once.
func inPieces(b *testing.B, data []byte, pieceSize, atOnce int, transfer func(offset int, piece []byte) error) time.Duration {
	return timed(b, func() error {
		var group errgroup.Group
		group.SetLimit(atOnce)
		for offset := 0; offset < len(data); offset += pieceSize {
			group.Go(func() error { return transfer(offset, data[offset:min(offset+pieceSize, len(data))]) })
		}
		return group.Wait()
	})
}

// putObjects stores data as separate objects, all at once.
func (c bareClient) putObjects(data []byte, count int) time.Duration {
	defer func() { require.NoError(c.b, c.root.open(c.b).Remove(c.b.Context(), "pieces")) }()
	return inPieces(c.b, data, len(data)/count, count, func(offset int, piece []byte) error {
		_, err := c.client.PutObject(c.b.Context(), &s3.PutObjectInput{
			Bucket: &c.root.Host, Key: c.root.key(fmt.Sprint("pieces/", offset)), Body: bytes.NewReader(piece),
		})
		return err
	})
}

// putParts stores data as one object, in the SDK's own parts of 8 MiB.
func (c bareClient) putParts(data []byte, atOnce int) time.Duration {
	manager := transfermanager.New(c.client, func(o *transfermanager.Options) { o.Concurrency = atOnce })
	return timed(c.b, func() error {
		_, err := manager.UploadObject(c.b.Context(), &transfermanager.UploadObjectInput{
			Bucket: &c.root.Host, Key: c.root.key("whole"), Body: bytes.NewReader(data),
		})
		return err
	})
}

// getRanges reads what putParts stored.
func (c bareClient) getRanges(into []byte, rangeSize, atOnce int) time.Duration {
	return inPieces(c.b, into, rangeSize, atOnce, func(offset int, piece []byte) error {
		out, err := c.client.GetObject(c.b.Context(), &s3.GetObjectInput{
			Bucket: &c.root.Host, Key: c.root.key("whole"), Range: aws.String(fmt.Sprintf("bytes=%d-%d", offset, offset+len(piece)-1)),
		})
		if err != nil {
			return err
		}
		defer out.Body.Close()
		_, err = io.ReadFull(out.Body, piece)
		return err
	})
}

func timed(b *testing.B, work func() error) time.Duration {
	start := time.Now()
	require.NoError(b, work())
	return time.Since(start)
}

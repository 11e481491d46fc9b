package blob_test

import (
	"context"
	"fmt"
	"log"

	"gocloud.dev/blob/memblob"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/blob"
)

func ExampleNew() {
	ctx := context.Background()
	bucket, err := blob.New(ctx, memblob.OpenBucket(nil), "mem://demo", blob.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer bucket.Close()
	fsys := fs.Retry(bucket, fs.RetryOptions{})

	fmt.Println(fs.WriteFile(ctx, fsys, "notes/a.txt", []byte("first")))
	fmt.Println(fs.WriteFile(ctx, fsys, "notes/a.txt", []byte("second")))
	// Output:
	// <nil>
	// create mem://demo/notes/a.txt: file already exists
}

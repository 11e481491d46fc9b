package fsurl_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ckpt/ckpt/fs/fsurl"
)

func ExampleOpen() {
	// Or "hdfs://namenode/runs/exp1", or "s3://bucket/runs/exp1".
	fsys, closeFS, err := fsurl.Open(context.Background(), "file:///data/runs/exp1")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = closeFS() }()
	fmt.Println(fsys)
	// Output: /data/runs/exp1
}

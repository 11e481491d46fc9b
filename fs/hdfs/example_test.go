package hdfs_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/hdfs"
)

func Example() {
	ctx := context.Background()
	cluster, err := hdfs.Open(ctx, "hdfs://prod/user/trainer/exp1", hdfs.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	// Pass store to checkpoint.Open, or use it directly.
	store := fs.Retry(cluster, fs.RetryOptions{})
	entries, err := store.List(ctx, ".")
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range entries {
		fmt.Println(entry.Name)
	}
}

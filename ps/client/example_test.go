package client_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	root, err := os.MkdirTemp("", "ps")
	check(err)
	defer os.RemoveAll(root)

	s, err := server.Open(ctx, fs.Local(root), server.Options{
		Dense: map[string]ps.DenseConfig{"weights": {Size: 3, LearningRate: 0.5}},
	})
	check(err)
	defer s.Close()
	c, err := client.InProcess(ctx, s, client.Options{}) // or client.Dial
	check(err)
	defer c.Close()
	table, err := c.Dense("weights")
	check(err)

	check(table.Push(ctx, []float32{2, 4, 6}))
	_, err = c.Save(ctx, trainstatus.Status{Step: 1})
	check(err)
	check(table.Push(ctx, []float32{1, 1, 1}))

	last, err := c.Load(ctx) // drops the second push
	check(err)
	weights := make([]float32, 3)
	check(table.Pull(ctx, weights))
	fmt.Println(last.Status.Step, weights)
	// Output: 1 [-1 -2 -3]
}

package server_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
)

func Example() {
	ctx := context.Background()
	root, err := os.MkdirTemp("", "ps")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(root)

	s, err := server.Open(ctx, fs.Local(root), server.Options{Sparse: map[string]ps.SparseConfig{"users": {Dim: 8}}})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		c, err := client.Dial(ctx, []string{listener.Addr().String()}, client.Options{})
		if err != nil {
			log.Fatal(err)
		}
		defer c.Close()
		if err := c.Stop(ctx); err != nil {
			log.Fatal(err)
		}
	}()
	fmt.Println("stopped:", s.Serve(ctx, listener))
	// Output: stopped: <nil>
}

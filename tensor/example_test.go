package tensor_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func ExampleScope() {
	ctx := context.Background()
	weights := []float32{1, 2, 3, 4, 5, 6}
	var scope tensor.Scope
	if err := scope.Add("weights", tensor.Of(weights, 2, 3)); err != nil {
		log.Fatal(err)
	}
	model := checkpoint.Part{Name: "model", State: &scope}

	saver, err := checkpoint.Open(ctx, memfs.NewDisk(), checkpoint.Options{})
	if err != nil {
		log.Fatal(err)
	}
	_, saveErr := saver.SaveCheckpoint(ctx, trainstatus.Status{Step: 1}, model)
	clear(weights)
	_, loadErr := saver.LoadCheckpoint(ctx, model)
	fmt.Println(weights, errors.Join(saveErr, loadErr, saver.Close()))
	// Output: [1 2 3 4 5 6] <nil>
}

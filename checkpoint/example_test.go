package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
)

func Example() {
	ctx := context.Background()
	disk := memfs.NewDisk() // a real job passes fs.Local("runs/exp1")

	train := func(steps int64) error {
		saver, err := checkpoint.Open(ctx, disk, checkpoint.Options{Keep: checkpoint.Policy{Last: 3}})
		if err != nil {
			return err
		}
		defer saver.Close()

		var weight float64
		model := checkpoint.Part{Name: "model", State: checkpoint.JSON(&weight)}
		info, err := saver.LoadCheckpoint(ctx, model)
		if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
			return err
		}
		fmt.Println("starting at step", info.Status.Step, "with weight", weight)

		for status := info.Status; status.Step < steps; {
			weight += 0.5
			if status.Step++; status.Step%10 == 0 {
				if _, err := saver.SaveCheckpoint(ctx, status, model); err != nil {
					return err
				}
			}
		}
		return nil
	}
	if err := errors.Join(train(25), train(50)); err != nil {
		log.Fatal(err)
	}
	// Output:
	// starting at step 0 with weight 0
	// starting at step 20 with weight 10
}

func ExampleLoop() {
	ctx, disk := context.Background(), memfs.NewDisk()
	saver, err := checkpoint.Open(ctx, disk, checkpoint.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer saver.Close()

	var weight float64
	loop, err := saver.Resume(ctx, checkpoint.LoopOptions{EverySteps: 4}, checkpoint.Part{Name: "model", State: checkpoint.JSON(&weight)})
	if err != nil {
		log.Fatal(err)
	}
	for range loop.Epochs(2) {
		for range loop.Batches(3) {
			weight++
		}
	}
	infos, err := checkpoint.Store{FS: disk}.List(ctx)
	for _, info := range infos {
		fmt.Println("step", info.Status.Step, "epoch", info.Status.Epoch, "batch", info.Status.Position)
	}
	fmt.Println(errors.Join(loop.Err(), err))
	// Output:
	// step 4 epoch 1 batch 1
	// step 6 epoch 2 batch 0
	// <nil>
}

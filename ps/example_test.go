package ps_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	root, err := os.MkdirTemp("", "ps-example")
	check(err)
	defer os.RemoveAll(root)
	saver, err := checkpoint.Open(ctx, fs.Local(root), checkpoint.Options{Deltas: true})
	check(err)
	defer saver.Close()

	users, err := ps.NewSparseTable(ps.SparseConfig{Dim: 2, Weight: ps.Rule{Kind: ps.NaiveRule, LearningRate: 0.5}}, ps.Place{})
	check(err)
	part := checkpoint.Part{Name: "users", State: users}
	for step := range int64(3) {
		// Slot, show, click, then the gradients of the weight and the embedding.
		check(users.Push(0, []uint64{42}, []float32{1, 1, 0, -1, 0.5, 0.5}))
		_, err = saver.SaveCheckpoint(ctx, trainstatus.Status{Step: step + 1}, part) // a delta, after the first
		check(err)
	}

	users.Clear()
	_, err = saver.LoadCheckpoint(ctx, part)
	check(err)
	values := make([]float32, users.Layout().PullWidth)
	check(users.Pull([]uint64{42}, values))
	fmt.Println("show", values[0], "click", values[1], "weight", values[2])
	// Output: show 3 click 0 weight 1.5
}

func ExampleDenseTable() {
	table, err := ps.NewDenseTable(ps.DenseConfig{Size: 2, Initializer: ps.Constant(1), LearningRate: 0.5, Mode: ps.Sync}, ps.Place{})
	if err != nil {
		log.Fatal(err)
	}
	for trainer, gradient := range [][]float32{{1, 0}, {3, 2}} {
		if err := table.Push(trainer, gradient); err != nil {
			log.Fatal(err)
		}
	}
	table.Step()
	fmt.Println(table.State())
	// Output: [0 0.5]
}

// Mlp trains a small image classifier. Kill it at any moment and run it again: it
// resumes, and ends with the same digest as a run that was never interrupted.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

func main() {
	root := flag.String("root", "runs/mlp", "`path` for the checkpoints, or a URL if built with -tags ckpt_remote")
	steps := flag.Int64("steps", 300, "train until so many steps are complete")
	every := flag.Int64("every", 100, "save every so many steps")
	data := flag.String("data", "", "`folder` of IDX files, such as Fashion-MNIST's (default: generated images)")
	flag.Parse()
	if err := run(context.Background(), *root, *data, *steps, *every); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, root, dataDir string, steps, every int64) (err error) {
	train, test, err := loadData(dataDir)
	if err != nil {
		return err
	}
	net, err := newNetwork()
	if err != nil {
		return err
	}

	fsys, closeFS, err := openStore(ctx, root)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, closeFS()) }()
	saver, err := checkpoint.Open(ctx, fsys, checkpoint.Options{Keep: checkpoint.Policy{Last: 3}, Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, saver.Close()) }()
	loop, err := saver.Resume(ctx, checkpoint.LoopOptions{EverySteps: every, Async: true},
		checkpoint.Part{Name: "model", State: &net.scope})
	if err != nil {
		return err
	}

	status := &loop.Status
	var order []int
	for step := range loop.Steps(steps) {
		if order == nil || status.Position == 0 {
			// The order follows from the epoch, so a resumed run finds it again.
			order = rand.New(rand.NewPCG(1, uint64(status.Epoch))).Perm(len(train))
		}
		loss, err := net.train(train.pick(order[status.Position:][:batchSize]), step+1)
		if err != nil {
			return err
		}
		status.Metrics = trainstatus.Metrics{"loss": loss}
		status.Examples += batchSize
		status.Position += batchSize
		if int(status.Position)+batchSize > len(train) {
			status.Epoch, status.Position = status.Epoch+1, 0
		}
	}
	if err := loop.Err(); err != nil {
		return err
	}

	accuracy, err := net.accuracy(test)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result{status.Step, loop.Resumed.Status.Step, accuracy, net.digest()})
}

type result struct {
	Step        int64   `json:"step"`
	ResumedFrom int64   `json:"resumed_from"`
	Accuracy    float64 `json:"accuracy"`
	Digest      string  `json:"digest"`
}

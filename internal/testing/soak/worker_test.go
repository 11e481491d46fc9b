package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/tensor"
)

// specVariable holds a worker's spec, as JSON. testdata/worker.py is the same worker in Python.
const specVariable = "CKPT_SOAK_SPEC"

// A spec says how one rank trains. It prints "loaded STEP AGENT" once, and then "saved STEP" for each acknowledged save.
type spec struct {
	Root, Launch    string
	Rank, WorldSize int
	CacheDir        string
	MemoryDir       string
	MemoryCopies    int
	Every, KeepLast int

	Compress, Incremental, Async, InPlace, Overlap bool
}

// weightCount makes the weights longer than a chunk, so that an incremental save reuses some.
const weightCount = 300_000

// weightsAt changes the first thousand with each step.
func weightsAt(step int64) []float32 {
	weights := make([]float32, weightCount)
	for i := range weights {
		weights[i] = float32(i)
	}
	for i := range 1000 {
		weights[i] += float32(step)
	}
	return weights
}

func TestMain(m *testing.M) {
	text := os.Getenv(specVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	var s spec
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		log.Fatal(err)
	}
	log.Fatal(s.train(context.Background()))
}

func (s spec) open(ctx context.Context) (*checkpoint.Saver, error) {
	fsys, _, err := fsurl.Open(ctx, s.Root)
	if err != nil {
		return nil, err
	}
	return checkpoint.Open(ctx, fsys, checkpoint.Options{
		Keep:     checkpoint.Policy{Last: s.KeepLast},
		Ranks:    checkpoint.Ranks{Rank: s.Rank, WorldSize: s.WorldSize, Launch: s.Launch},
		Compress: s.Compress, Incremental: s.Incremental, MaxChain: 3, CacheDir: s.CacheDir,
		MemoryDir: s.MemoryDir, MemoryCopies: s.MemoryCopies, MemoryAddress: "127.0.0.1",
		Events: func(e checkpoint.Event) {
			if e.Kind == checkpoint.EventSave && e.Err == nil {
				fmt.Println("saved", e.Step)
			}
		},
	})
}

// train returns only with an error.
func (s spec) train(ctx context.Context) error {
	saver, err := s.open(ctx)
	if err != nil {
		return err
	}
	weights, own, scope := weightsAt(0), []int64{int64(s.Rank)}, tensor.Scope{InPlace: s.InPlace}
	shard := tensor.Shard{Whole: []int64{int64(s.WorldSize)}, Offset: []int64{int64(s.Rank)}}
	if err := errors.Join(scope.Add("weights", tensor.Of(weights, weightCount)), scope.AddShard("own", tensor.Of(own, 1), shard)); err != nil {
		return err
	}
	options := checkpoint.LoopOptions{EverySteps: int64(s.Every), Async: s.Async, MaxFailedSaves: math.MaxInt}
	loop, err := saver.Resume(ctx, options, checkpoint.Part{Name: "model", State: &scope})
	if err != nil {
		return err
	}
	step := loop.Status.Step
	if !slices.Equal(weights, weightsAt(step)) || own[0] != int64(s.Rank)+step {
		return fmt.Errorf("the state is not that of step %d", step)
	}
	fmt.Println("loaded", step, 0)
	for range loop.Steps(math.MaxInt32) {
		for i := range 1000 {
			weights[i]++
		}
		own[0]++
	}
	return loop.Err()
}

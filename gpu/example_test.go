package gpu_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/ps"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 2, EmbeddingThreshold: 10}, ps.Place{})
	check(err)
	cache, err := gpu.New(gpu.Local(table), gpu.Options{Settings: map[string]float32{"learning_rate": 0.1}})
	check(err)
	defer cache.Close()

	keys := [][]uint64{{7, 7}} // one slot, in which a key occurs twice
	values := [][]float32{make([]float32, 2*5)}
	gradients := [][]float32{{
		// show, click, weight, embedding
		1, 0, 0.5, 0, 0,
		1, 1, -0.25, 0, 0,
	}}

	check(cache.QueuePass(ctx, keys...))
	for pass := range 2 {
		check(cache.BeginPass(ctx))
		if pass == 0 {
			check(cache.QueuePass(ctx, keys...)) // prepared while this pass trains
		}
		check(cache.PullSparse(keys, values))
		fmt.Println(values[0][:5])
		check(cache.PushSparseGrad(keys, gradients, 2))
		check(cache.EndPass(ctx))
	}
	// Output:
	// [0 0 0 0 0]
	// [2 1 -0.025 0 0]
}

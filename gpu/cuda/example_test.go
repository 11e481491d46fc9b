package cuda_test

import (
	"log"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda"
	"github.com/ckpt/ckpt/ps"
)

// A cache on GPUs is used exactly as one on the host is.
func Example() {
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 16}, ps.Place{})
	if err != nil {
		log.Fatal(err)
	}
	cache, err := gpu.New(gpu.Local(table), gpu.Options{Backend: cuda.Backend{Devices: []int{0, 1}}})
	if err != nil {
		log.Fatal(err) // no driver, or fewer than two GPUs
	}
	defer cache.Close()
}

package main

import (
	"context"

	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda"
	"github.com/ckpt/ckpt/ps/client"
)

// A pulled row is the show and click counts, then the embedding.
const (
	countsWidth = 2
	pullWidth   = countsWidth + embeddingWidth
)

// backends are the values of -cache.
var backends = map[string]gpu.Backend{"host": gpu.Host{}, "cuda": cuda.Backend{}}

// embeddings trains rows on the servers, or in a cache if there is one.
type embeddings struct {
	table *client.Sparse
	cache *gpu.Cache
	group *group // nil unless there are several caches
}

// openEmbeddings has the caches of several lanes train in lock step.
func (t *trainer) openEmbeddings() (err error) {
	e := &t.embeddings
	e.table, err = t.client.Sparse(embeddingTable)
	if err != nil || !t.embeds || t.cache == "" {
		return err
	}
	options := gpu.Options{Backend: backends[t.cache], Prefetch: true}
	if t.lanes > 1 {
		e.group = &group{place: t.place}
		options.Exchange = e.group
	}
	e.cache, err = gpu.New(e.table, options)
	return err
}

func (e *embeddings) close() {
	if e.group != nil && e.group.Mesh != nil {
		e.group.Close()
	}
	if e.cache != nil {
		e.cache.Close()
	}
}

func (e *embeddings) beginPass(ctx context.Context, keys [][]uint64) error {
	if err := e.cache.QueuePass(ctx, keys...); err != nil {
		return err
	}
	return e.cache.BeginPass(ctx)
}

// sitOut takes part in a step for which this lane has no examples, since the others need its rows.
func (e *embeddings) sitOut() error {
	if e.group == nil {
		return nil
	}
	if err := e.cache.PullSparse([][]uint64{nil}, [][]float32{nil}); err != nil {
		return err
	}
	return e.cache.PushSparseGrad([][]uint64{nil}, [][]float32{nil}, 1)
}

// lookUp returns the network's input for a batch.
func (e *embeddings) lookUp(ctx context.Context, batch []criteo.Example) (input matrix, err error) {
	keys := keysOf(batch)
	pulled := newMatrix(len(keys), pullWidth)
	if e.cache != nil {
		err = e.cache.PullSparse([][]uint64{keys}, [][]float32{pulled.Data})
	} else {
		err = e.table.Pull(ctx, keys, pulled.Data)
	}
	return inputOf(batch, pulled), err
}

// push sends each key one show, the example's click, and its embedding's gradient.
func (e *embeddings) push(ctx context.Context, batch []criteo.Example, inputGrad matrix) error {
	var rows []float32
	for i, example := range batch {
		for slot := range criteo.Slots {
			if e.cache == nil {
				rows = append(rows, float32(slot)) // a cache knows its slots already
			}
			rows = append(rows, 1, example.Click)
			rows = append(rows, row(inputGrad, i)[slot*embeddingWidth:][:embeddingWidth]...)
		}
	}
	if e.cache != nil {
		return e.cache.PushSparseGrad([][]uint64{keysOf(batch)}, [][]float32{rows}, 1)
	}
	return e.table.Push(ctx, keysOf(batch), rows)
}

func keysOf(batch []criteo.Example) []uint64 {
	keys := make([]uint64, 0, len(batch)*criteo.Slots)
	for _, example := range batch {
		keys = append(keys, example.Keys[:]...)
	}
	return keys
}

// inputOf lays each example's embeddings and counts end to end.
func inputOf(batch []criteo.Example, pulled matrix) matrix {
	input := make([]float32, 0, len(batch)*inputWidth)
	for i, example := range batch {
		for slot := range criteo.Slots {
			input = append(input, row(pulled, i*criteo.Slots+slot)[countsWidth:]...)
		}
		input = append(input, example.Counts[:]...)
	}
	return asMatrix(input, inputWidth)
}

package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/ps"
)

// A result is the last line of output.
type result struct {
	Step        int64   `json:"step"`
	ResumedFrom int64   `json:"resumed_from"`
	AUC         float64 `json:"auc"`
	Digest      string  `json:"digest"`
}

// report scores the final checkpoint, as a model server would: it loads what any
// number of servers saved into two whole tables.
func (j *job) report(ctx context.Context, number, resumedFrom int64) error {
	embeddings, err := ps.NewSparseTable(j.embeddingConfig(), ps.Place{})
	if err != nil {
		return err
	}
	defer embeddings.Close()
	weights, err := ps.NewDenseTable(j.weightConfig(), ps.Place{})
	if err != nil {
		return err
	}
	info, err := checkpoint.Store{FS: j.root}.Load(ctx, number,
		checkpoint.Part{Name: embeddingTable, State: embeddings}, checkpoint.Part{Name: weightTable, State: weights})
	if err != nil {
		return err
	}
	r := result{Step: info.Status.Step, ResumedFrom: resumedFrom}
	r.AUC, err = j.evaluate(embeddings, weights)
	if err != nil {
		return err
	}
	r.Digest, err = digest(embeddings, weights)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(r)
}

func (j *job) evaluate(embeddings *ps.SparseTable, weights *ps.DenseTable) (float64, error) {
	flat := make([]float32, weights.Len())
	if err := weights.Pull(flat); err != nil {
		return 0, err
	}
	var scores []float32
	for batch := range slices.Chunk(j.test, 1024) {
		pulled := newMatrix(len(batch)*criteo.Slots, pullWidth)
		if err := embeddings.Pull(keysOf(batch), pulled.Data); err != nil {
			return 0, err
		}
		activations := j.network.forward(flat, inputOf(batch, pulled))
		scores = append(scores, activations[len(activations)-1].Data...)
	}
	return criteo.AUC(j.test, scores), nil
}

// digest hashes every weight and all optimizer state.
func digest(embeddings *ps.SparseTable, weights *ps.DenseTable) (string, error) {
	hash := sha256.New()
	write := func(data any) error { return binary.Write(hash, binary.LittleEndian, data) }
	err := errors.Join(write(weights.State()), embeddings.Scan(func(key uint64, row []float32) error {
		return errors.Join(write(key), write(row))
	}))
	return hex.EncodeToString(hash.Sum(nil)), err
}

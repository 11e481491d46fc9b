// Package wire is the protocol between parameter servers and their clients: the
// code generated from ps.proto, and what both ends must agree on beside it.
package wire

//go:generate go run github.com/bufbuild/buf/cmd/buf@v1.75.0 generate

import (
	"fmt"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
)

// Envelope is the room that a message needs beside its keys and values.
const Envelope = 1024

// A Job is what all servers and clients must have in common. They compare it as JSON.
type Job struct {
	Servers         int                        `json:"servers"`
	Trainers        int                        `json:"trainers"`
	MaxMessageBytes int                        `json:"max_message_bytes"`
	Dense           map[string]ps.DenseConfig  `json:"dense"`
	Sparse          map[string]ps.SparseConfig `json:"sparse"`
	// Follows is set by replicas, whose replies name their Version.
	Follows bool `json:"follows,omitempty"`
}

// A Word is a key or a value. Every supported machine is little-endian, so
// memory already has the layout of the wire.
type Word interface{ uint64 | float32 }

// Words views bytes as words, without a copy.
func Words[T Word](b []byte) ([]T, error) {
	if len(b)%mem.SizeOf[T]() != 0 {
		return nil, Refuse(fmt.Errorf("%d bytes are not a whole number of %T values", len(b), T(0)))
	}
	return mem.Values[T](b), nil
}

// PieceBytes is the most data in one StatePiece.
func (j Job) PieceBytes() int { return min(4<<20, j.MaxMessageBytes/2) }

// AnySync reports whether a table holds its pushes until a barrier.
func (j Job) AnySync() bool {
	for _, config := range j.Dense {
		if config.Mode == ps.Sync {
			return true
		}
	}
	for _, config := range j.Sparse {
		if config.Mode == ps.Sync {
			return true
		}
	}
	return false
}

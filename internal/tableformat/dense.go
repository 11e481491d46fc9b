package tableformat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/mem"
)

// Scalars is the state of a dense table outside its arrays.
type Scalars struct {
	RateScale  float32 `json:"rate_scale"`
	Beta1Power float32 `json:"beta1_power"`
	Beta2Power float32 `json:"beta2_power"`
}

// FreshScalars returns the scalars of a new table.
func FreshScalars() Scalars { return Scalars{RateScale: 1, Beta1Power: 1, Beta2Power: 1} }

type denseMeta struct {
	header
	Config json.RawMessage `json:"config"`
	Scalars
}

// A Piece is one server's share of a dense table: its range of each array, one after another.
type Piece struct {
	denseMeta
	share *checkpoint.Share
}

// OpenPieces returns the pieces of a dense table by server. It reads no file.
func OpenPieces(src *checkpoint.Source) ([]Piece, error) {
	shares, err := byServer(src.Shares)
	if err != nil {
		return nil, err
	}
	pieces := make([]Piece, len(shares))
	for i, share := range shares {
		pieces[i].share = share
		if _, err := decodeMeta(share, share.Meta, &pieces[i].denseMeta); err != nil {
			return nil, err
		}
	}
	return pieces, nil
}

// File returns the piece's file, which must hold so many floats.
func (p Piece) File(floats int) (*checkpoint.StoredFile, error) {
	return sizedFile(p.share, stateFile, int64(floats), floatBytes)
}

// DenseSnapshot describes a piece of so many floats, which write produces.
func DenseSnapshot(place Place, config any, scalars Scalars, floats int, write func(context.Context, io.Writer) error) (*checkpoint.Snapshot, error) {
	settings, configErr := json.Marshal(config)
	meta, err := json.Marshal(denseMeta{header{formatVersion, place}, settings, scalars})
	if err := errors.Join(configErr, err); err != nil {
		return nil, fmt.Errorf("describe dense table: %w", err)
	}
	file := checkpoint.File{Name: stateFile, SizeHint: int64(floats) * floatBytes, Write: write}
	file.Scan = func() health.Scanner {
		return finite.Arrays(finite.Array{Name: stateFile, DType: "F32", Size: file.SizeHint, Role: health.Weights})
	}
	return &checkpoint.Snapshot{Kind: DenseKind, Meta: meta, Files: []checkpoint.File{file}}, nil
}

// DenseSnapshotOf is DenseSnapshot for floats in memory.
func DenseSnapshotOf(place Place, config any, scalars Scalars, state []float32) (*checkpoint.Snapshot, error) {
	return DenseSnapshot(place, config, scalars, len(state), func(_ context.Context, w io.Writer) error {
		_, err := w.Write(mem.Bytes(state))
		return err
	})
}
